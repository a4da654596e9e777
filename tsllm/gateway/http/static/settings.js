// Reads the settings' fields, and marks those that are wrong.

import { $ } from "./dom.js";

const READERS = {
  temperature(text) {
    const number = /^(\d+[.,]?\d*|[.,]\d+)$/.test(text) ? Number(text.replace(",", ".")) : NaN;
    return number <= 2 ? { value: number } : { problem: "The temperature must be a number from 0 to 2, or empty." };
  },
  max_tokens(text) {
    const isWhole = /^\d{1,9}$/.test(text) && Number(text) > 0;
    return isWhole ? { value: Number(text) } : { problem: "The token limit must be a whole number above 0, or empty." };
  },
  key(text) {
    const problem = "The API key has a character that no key has, such as a curly quote or a space. Paste it again.";
    return /^[!-~]+$/.test(text) ? { value: text } : { problem };
  },
};

export const CHECKED = Object.keys(READERS);
export const SAVED = ["system", "temperature", "max_tokens"]; // with each chat

export function mark(name, problem = "") {
  $(name).setAttribute("aria-invalid", Boolean(problem));
  $(`${name}-problem`).textContent = problem;
}

// Gives { value } or { problem }. An empty field has neither.
export function read(name) {
  const text = $(name).value.trim();
  const result = text ? READERS[name](text) : {};
  mark(name, result.problem);
  return result;
}
