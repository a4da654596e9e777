// The chat that this tab shows. A reload keeps it, and a new tab starts from the chat that was changed last.

import { hasDraft, includes, newChat } from "./conversation.js";
import { attempt, backupKey } from "./leftovers.js";
import * as store from "./store.js";

export let chat = newChat();

// "change" asks for the chat to be drawn again.
export const events = new EventTarget();

let isAuthor = false; // whether this tab has changed the chat
let isRestored = false;

function remember() {
  if (isRestored) attempt(() => (sessionStorage.tsllmTab = JSON.stringify({ id: chat.id, page: store.PAGE, isAuthor })));
}

export const redraw = () => events.dispatchEvent(new Event("change"));

// Call it after every change to `chat`.
export function save(options) {
  if (!isRestored) return;
  isAuthor = true;
  remember();
  return store.save(chat, options);
}

export function show(next) {
  [chat, isAuthor] = [next, false];
  remember();
}

// Gives false if saved chats may exist that could not be read.
export async function restore() {
  const before = attempt(() => JSON.parse(sessionStorage.tsllmTab)) ?? {};
  const isOwn = ({ area, key }) => area === "sessionStorage" || key === backupKey(before.page, before.id);
  const own = (await store.adoptLeftovers()).filter(({ sources }) => sources.some(isOwn)).map((each) => each.chat);
  let { chats, error } = await store.list();
  // After a crash, the database may be ahead of the backup.
  const wanted = own.sort((a, b) => b.updated - a.updated)[0] ?? { id: before.id, clock: {} };
  const found = chats.find(({ id, clock }) => id === wanted.id && includes(clock, wanted.clock)) ?? own[0] ?? chats[0];
  if (found) chat = await store.load(found).catch((failure) => ((error = failure), found));
  [isRestored, isAuthor] = [true, chat.id === before.id && Boolean(before.isAuthor)];
  remember();
  return !error;
}

store.events.addEventListener("saved", remember); // a copy has a new id

// Another tab has saved this chat with its own draft and system prompt. Saving ours again keeps them, in a copy.
store.events.addEventListener("elsewhere", ({ detail: { id, clock, system } }) => {
  const isReplaced = hasDraft(chat) || (chat.settings.system && chat.settings.system !== system);
  if (id === chat.id && isAuthor && isReplaced && !includes(chat.clock, clock)) save({ updated: chat.updated });
});
