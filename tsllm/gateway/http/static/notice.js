// The line under the chat: what is going on, or what went wrong and the steps that mend it.

import { $, button } from "./dom.js";
import { mark } from "./settings.js";

// `steps` are { label, run }. `field` is the setting that is the cause, and `hint` is shown beside it.
// `topic` lets whoever sees the cause go clear it.
export class Problem extends Error {
  constructor(message, { code = null, field = null, hint = message, topic = field, steps = [] } = {}) {
    super(message);
    Object.assign(this, { code, field, hint, topic, steps });
  }
}

// That of the notice on show: "" if it has none, and null if nothing is shown that the user must still see.
export let topic = null;

export function say(text, { isError = false, steps = [], about = isError || steps.length ? "" : null } = {}) {
  topic = about;
  Object.assign($("status"), { textContent: text, className: isError ? "error" : "" });
  if ($("steps").contains(document.activeElement)) $("prompt").focus();
  $("steps").replaceChildren(...steps.map(({ label, run }) => button(label, run)));
  if (steps.length) $("steps").firstChild.id = "action";
}

export function report({ message, field, hint, topic: about, steps }) {
  if (field) {
    $("settings").open = true;
    mark(field, hint);
    $(field).scrollIntoView({ block: "nearest" });
  }
  say(message, { isError: true, steps, about: about ?? "" });
}

// For an error whose cause has gone. Its steps stay.
export function reword(text) {
  Object.assign($("status"), { textContent: text, className: "" });
}

export function clear(...topics) {
  if (topics.includes(topic)) say("");
}
