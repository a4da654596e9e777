// Draws messages. A user's text goes in as text. A model's is Markdown with HTML and images off, sanitised as well.

import { pictureView } from "./pictures.js";

const markdown = window.markdownit({ html: false, breaks: true }).disable("image");

function element(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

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
  const button = element("button", "copy", "Copy");
  button.setAttribute("aria-label", label);
  button.onclick = async () => {
    button.textContent = await copy(text).then(() => "Copied", () => "Select it and copy");
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  return button;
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

export function messageView({ role, content, pictures = [], thinking = "", note = "", isForgotten = false }, isWriting = false) {
  const view = role === "user" ? element("div", "user", content) : element("div", "turn");
  view.classList.toggle("forgotten", isForgotten);
  view.prepend(...pictures.map(pictureView));
  if (role === "user") return view;
  const waiting = content || thinking ? "" : "Waiting for the model…";
  view.append(element("div", "thinking", thinking), formatted(content), element("div", "note", isWriting ? waiting : note));
  if (content && !isWriting) view.append(copyButton("Copy the reply", content));
  return view;
}
