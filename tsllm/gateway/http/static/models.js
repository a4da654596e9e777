// The list of models, which follows the server's.

import { isReady, listModels } from "./api.js";
import { $ } from "./dom.js";
import * as notice from "./notice.js";
import { read } from "./settings.js";
import { chat, redraw } from "./tab.js";

const WATCH_MILLISECONDS = 3000;

export let cards = []; // of the models that chat

// The chat's model, or else the first. The chat keeps its choice until it is sent to another, since that model may return.
export const chosen = () => cards.find(({ id }) => id === chat.settings.model) ?? cards[0];

// The card of a model that is still loading has only its name.
export const mostPictures = (card) => card.max_images ?? (card.max_model_len ? 0 : Infinity);

export function drawModels() {
  const select = $("model"), ids = cards.map(({ id }) => id);
  if (JSON.stringify(ids) !== JSON.stringify([...select.options].map(({ value }) => value))) {
    select.replaceChildren(...ids.map((id) => new Option(id, id)));
  }
  select.value = chosen()?.id ?? "";
}

export async function refresh(signal) {
  const { value: key, problem } = read("key");
  if (problem) throw new notice.Problem(problem, { field: "key" });
  const found = await listModels(key, signal), isChanged = JSON.stringify(found) !== JSON.stringify(cards);
  cards = found;
  if (cards.some(({ id }) => id === knownGone)) knownGone = null;
  if (isChanged) redraw();
  if (!cards.length) throw new notice.Problem("This server has no model that chats.");
}

let knownGone = null; // the model whose absence the user has been told of

// The name of the model that the user expects to answer.
export const expected = () => (chat.settings.model !== knownGone && chat.settings.model) || chosen()?.id;

// The text that tells the user so.
export function announceGone(model) {
  knownGone = model;
  return `The server no longer has ${model}, so ${chosen().id} is selected.`;
}

const isReplaced = () => chat.settings.model && chosen() && chosen().id !== chat.settings.model;

export function sayIfReplaced() {
  if (isReplaced()) notice.say(announceGone(chat.settings.model), { about: "models" });
}

let latest = null;

// Refreshes the list unasked. It leaves alone a notice about anything else.
export async function connect() {
  const own = (latest = refresh()), problem = await own.catch((error) => error);
  if (own !== latest || ![null, "models", "key"].includes(notice.topic)) return;
  const steps = problem?.field ? [] : [{ label: "Try again", run: connect }];
  if (problem) return notice.report(Object.assign(problem, { topic: "models", steps }));
  notice.clear("models", "key");
  sayIfReplaced();
}

// A restart shows as a time when the server is not ready.
export async function watch() {
  for (let wasReady = null; ; ) {
    if (!document.hidden) {
      const ready = await isReady(WATCH_MILLISECONDS);
      if (ready && wasReady === false) {
        if (notice.topic === "down") notice.reword("The server is back.");
        await connect();
      }
      wasReady = ready;
    }
    await new Promise((resolve) => setTimeout(resolve, WATCH_MILLISECONDS));
  }
}
