// Saves chats. Only a change is written, so an idle tab writes nothing. A chat stays in memory until the database has all
// of it, and `risks` says what closing the page would lose meanwhile.

import { includes, newId, picturesOf } from "./conversation.js";
import * as database from "./database.js";
import { attempt, readLeftovers, removeSource, writeBackup } from "./leftovers.js";

export const PAGE = newId();

// "saved" follows each round of writes. "elsewhere" tells of another tab's write, in its `detail`.
export const events = new EventTarget();

const otherTabs = attempt(() => new BroadcastChannel("tsllm"));
const unsaved = new Map(); // chat: { sources, backedUp: its backup's clock, isTextSafe: after the last try, error: the database's }
const safePictures = new WeakMap(); // chat: the ids of its pictures that storage has
let changes = 0, queue = Promise.resolve(), nextRound = null, timer = null;

const inTurn = (job) => (queue = queue.then(job, job));
const loadedPictures = (chat) => picturesOf(chat).filter(({ url }) => url);
const markPicturesSafe = (chat) => safePictures.set(chat, new Set(loadedPictures(chat).map(({ id }) => id)));

// Resolves when the write has ended, well or not. With a delay, many changes share a write and nothing is returned.
export function save(chat, { delay = 0, updated = Date.now() } = {}) {
  Object.assign(chat, { updated, clock: { ...chat.clock, [PAGE]: ++changes } });
  if (!unsaved.has(chat)) unsaved.set(chat, { sources: [] });
  if (!delay) return flush();
  timer ??= setTimeout(() => ((timer = null), flush()), delay);
}

function flush() {
  return (nextRound ??= inTurn(async () => {
    nextRound = null;
    for (const [chat, entry] of [...unsaved]) {
      entry.error = await write(chat).catch((error) => (backUp(chat), error));
    }
    events.dispatchEvent(new Event("saved"));
  }));
}

async function write(chat) {
  const { clock } = chat, missing = await database.writeText(chat);
  otherTabs?.postMessage({ id: chat.id, clock, system: chat.settings.system });
  const safe = new Set(loadedPictures(chat).map(({ id }) => id).filter((id) => !missing.has(id)));
  if (!unsaved.get(chat).sources.some(({ hasPictures }) => hasPictures)) safePictures.set(chat, safe);
  for (const picture of loadedPictures(chat).filter(({ id }) => missing.has(id))) {
    await database.writePicture(chat, picture);
    safePictures.get(chat)?.add(picture.id);
  }
  if (chat.clock === clock) forget(chat);
}

// Removes the chosen sources of a chat, unless another chat still lies in them.
function release(chat, isChosen) {
  const entry = unsaved.get(chat), chosen = entry.sources.filter(isChosen);
  entry.sources = entry.sources.filter((source) => !isChosen(source));
  const needed = [...unsaved.values()].flatMap(({ sources }) => sources);
  chosen.filter((source) => !needed.includes(source)).forEach(removeSource);
}

function forget(chat) {
  release(chat, () => true);
  unsaved.delete(chat);
}

function backUp(chat) {
  const entry = unsaved.get(chat);
  if (entry.backedUp === chat.clock) return;
  const source = writeBackup(PAGE, chat);
  entry.isTextSafe = Boolean(source);
  if (!source) return;
  release(chat, ({ key, hasPictures }) => !hasPictures && key !== source.key);
  entry.sources = [...entry.sources.filter(({ hasPictures }) => hasPictures), source];
  entry.backedUp = chat.clock;
}

// Gives { chat, isTextSafe, error } for each chat that storage does not have whole. No error means that its write is under way.
export function risks() {
  return [...unsaved].flatMap(([chat, { isTextSafe, error }]) => {
    const isSafe = isTextSafe && loadedPictures(chat).every(({ id }) => safePictures.get(chat)?.has(id));
    return isSafe ? [] : [{ chat, isTextSafe, error }];
  });
}

// Moves the leftovers to the database, and gives them.
export async function adoptLeftovers() {
  const leftovers = readLeftovers();
  for (const { chat, source } of leftovers) {
    const newest = leftovers
      .map((each) => each.chat)
      .filter(({ id }) => id === chat.id)
      .reduce((best, other) => (includes(other.clock, best.clock) ? other : best), chat);
    const urls = new Map(loadedPictures(chat).map(({ id, url }) => [id, url]));
    for (const picture of picturesOf(newest)) picture.url ??= urls.get(picture.id);
    const sources = [...(unsaved.get(newest)?.sources ?? []), source];
    unsaved.set(newest, { sources, backedUp: newest.clock, isTextSafe: true });
  }
  const adopted = [...unsaved].map(([chat, { sources }]) => ({ chat, sources }));
  for (const { chat } of adopted) await load(chat).catch(() => markPicturesSafe(chat));
  await flush();
  return adopted;
}

// Gives { chats }, the newest first and perhaps without their pictures, and an `error` if the database cannot be read.
export function list() {
  return inTurn(async () => {
    let error = null;
    const stored = await database.readChats().catch((failure) => ((error = failure), [])), held = [...unsaved.keys()];
    const isOutdated = (chat) => held.some(({ id, clock }) => id === chat.id && includes(clock, chat.clock));
    return { chats: [...held, ...stored.filter((chat) => !isOutdated(chat))].sort((a, b) => b.updated - a.updated), error };
  });
}

// Fetches the pictures of a chat from the list.
export async function load(chat) {
  if (safePictures.has(chat) || (unsaved.has(chat) && chat.clock[PAGE])) return chat;
  if (picturesOf(chat).some(({ url }) => !url)) await database.readPictures(chat);
  markPicturesSafe(chat);
  return chat;
}

// Saving a loaded chat again undoes this. `open` is the chat that the tab shows.
export async function remove(chat, open) {
  await inTurn(async () => {
    await database.deleteChat(chat.id, open.id).catch((error) => {
      if (!unsaved.has(chat)) throw error;
    });
    if (unsaved.has(chat)) forget(chat);
    safePictures.set(chat, new Set());
  });
  await flush(); // what did not fit may fit now
}

// For a page that is about to close.
export function backUpAll() {
  for (const chat of unsaved.keys()) backUp(chat);
}

otherTabs?.addEventListener("message", ({ data }) => events.dispatchEvent(new CustomEvent("elsewhere", { detail: data })));
