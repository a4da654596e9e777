// Draws messages. A user's text goes in as text. A model's is Markdown with HTML and images off, sanitised as well.

import { button, element } from "./dom.js";

// With references on, a line such as "[1]: https://example.com" would not be shown.
const markdown = window.markdownit({ html: false, breaks: true }).disable(["image", "reference"]);
const shownPlain = new WeakSet(); // of replies

// navigator.clipboard is missing on plain HTTP beyond localhost.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement, area = document.body.appendChild(element("textarea", "", text));
  area.select();
  const isCopied = document.execCommand("copy");
  area.remove();
  focused.focus();
  if (!isCopied) throw new Error("refused");
}

function copyButton(label, text) {
  const view = button("Copy", null, { className: "quiet", label });
  view.onclick = async () => {
    view.textContent = await copy(text).then(() => "Copied", () => "Select it and copy");
    setTimeout(() => (view.textContent = "Copy"), 2000);
  };
  return view;
}

function formatted(text) {
  const view = element("div", "assistant");
  view.append(window.DOMPurify.sanitize(markdown.render(text), { RETURN_DOM_FRAGMENT: true, FORBID_ATTR: ["style"] }));
  for (const link of view.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const block of view.querySelectorAll("pre")) {
    const frame = element("div", "code");
    block.replaceWith(frame);
    frame.append(block, copyButton("Copy the code", block.textContent));
  }
  return view;
}

export function pictureView({ name, url, problem }, index, { isReading = false, isLeftOut = false } = {}) {
  const title = name || `Picture ${index + 1}`;
  if (isReading) return element("span", "placeholder", `Reading ${title}…`);
  if (!url) return element("span", "placeholder error", `${title} ${problem ? "cannot be read" : "was not saved"}.`);
  const image = Object.assign(new Image(), { src: url, alt: title, className: "picture" });
  if (!isLeftOut) return image;
  const view = element("figure", "left-out");
  view.append(image, element("figcaption", "caption", "Not sent to this model"));
  return view;
}

// `stateOf` gives pictureView's options for a picture.
export function questionView({ content, pictures = [] }, stateOf) {
  const view = element("div", "user", content);
  view.prepend(...pictures.map((picture, index) => pictureView(picture, index, stateOf(picture))));
  return view;
}

// Markdown does not show everything, such as a table's surplus cells or the backslashes of a formula.
function plainButton(reply, view) {
  const toggle = button("Plain text", null, { className: "quiet" });
  const draw = () => toggle.setAttribute("aria-pressed", shownPlain.has(reply));
  toggle.onclick = () => {
    if (!shownPlain.delete(reply)) shownPlain.add(reply);
    view.querySelector(":scope > .assistant").replaceWith(contentView(reply));
    draw();
  };
  draw();
  return toggle;
}

const contentView = (reply) => (shownPlain.has(reply) ? element("div", "assistant plain", reply.content) : formatted(reply.content));

export function replyView(reply, { isWriting = false, retry = null } = {}) {
  const { content, thinking, note, isUnfinished, earlier = [] } = reply, view = element("div", "turn");
  if (earlier.length && !isWriting) {
    const attempts = view.appendChild(element("details", "earlier"));
    const title = earlier.length > 1 ? `${earlier.length} earlier attempts` : "Earlier attempt";
    attempts.append(element("summary", "", title), ...earlier.map((attempt) => replyView(attempt)));
  }
  const waiting = content || thinking ? "" : "Waiting for the model…", ending = note || (isUnfinished ? "This reply was not finished." : "");
  view.append(element("div", "thinking", thinking), contentView(reply), element("div", "note", isWriting ? waiting : ending));
  if (content && !isWriting) view.append(copyButton("Copy the reply", content), plainButton(reply, view));
  if (retry && !isWriting) view.append(button("Retry", retry, { className: isUnfinished ? "" : "quiet" }));
  return view;
}
