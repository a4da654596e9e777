// Draws the chat's messages, and marks what the chosen model is not sent.

import { isReading } from "./attachments.js";
import { leftOutFor, picturesIn } from "./conversation.js";
import { $, counted, element } from "./dom.js";
import { chosen } from "./models.js";
import { questionView, replyView } from "./render.js";
import { retry, running } from "./reply.js";
import { chat } from "./tab.js";

// Gives a function that scrolls to the end, if the end is in sight now.
export function following(slack = 0) {
  const log = $("log"), isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 60 + slack;
  return () => isFollowing && (log.scrollTop = log.scrollHeight);
}

// Keeps the end in sight when a notice or the settings take room from the log, and when a picture gets its height.
export function holdTheEnd() {
  const log = $("log");
  let height = log.clientHeight;
  new ResizeObserver(() => {
    following(Math.max(0, height - log.clientHeight))();
    height = log.clientHeight;
  }).observe(log);
  log.addEventListener("load", ({ target }) => following(target.height)(), true);
}

const messageOf = new WeakMap(); // by view

// A view that has not changed stays, since it may hold the focus, a selection, or a button that is being pressed.
function update(log, views) {
  for (const old of [...log.children].slice(views.length)) old.remove();
  views.forEach((view, index) => {
    const old = log.children[index];
    if (!old) log.append(view);
    else if (messageOf.get(old) !== messageOf.get(view) || !old.isEqualNode(view)) old.replaceWith(view);
  });
}

export function drawLog() {
  const log = $("log"), leftOut = leftOutFor(chat, chosen()?.id), hadFocus = log.contains(document.activeElement);
  const stateOf = (picture) => ({ isReading: isReading(picture), isLeftOut: leftOut.pictures.includes(picture.id) });
  const views = chat.messages.map((message, index) => {
    const last = index === chat.messages.length - 1 ? { isWriting: Boolean(running), retry } : {};
    const view = message.role === "user" ? questionView(message, stateOf) : replyView(message, last);
    view.classList.toggle("left-out", index < leftOut.messages);
    messageOf.set(view, message);
    return view;
  });
  if (leftOut.messages) views.splice(leftOut.messages, 0, element("div", "caption", "The messages above are not sent to this model."));
  update(log, views);
  log.setAttribute("aria-busy", Boolean(running));
  if (hadFocus && !log.contains(document.activeElement)) log.focus({ preventScroll: true });

  const pictures = picturesIn([...chat.messages, chat.draft]).filter(({ id }) => leftOut.pictures.includes(id)).length;
  const first = leftOut.messages && `the first ${counted(leftOut.messages, "message")}`;
  const parts = [first, pictures && counted(pictures, "picture")].filter(Boolean);
  $("left-out").hidden = !parts.length;
  $("left-out-text").textContent = `Not sent to ${leftOut.model}: ${parts.join(" and ")}.`;
}

export function drawTokens() {
  const follow = following();
  $("log").lastChild.replaceWith(replyView(chat.messages.at(-1), { isWriting: true }));
  follow();
}
