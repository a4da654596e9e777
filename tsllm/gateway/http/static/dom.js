// Small helpers for the page's elements and wording.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

export function button(text, onclick, { className = "", label = null } = {}) {
  const view = Object.assign(element("button", className, text), { type: "button", onclick });
  if (label) view.setAttribute("aria-label", label);
  return view;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
