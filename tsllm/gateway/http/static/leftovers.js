// Chats that wait in Web Storage for the database: those of the page's first format, and backups. A backup is a chat's
// text, written when the database fails, or when the page closes and has no time left for a transaction.
//
// A source is where such a chat lies: { area, key, text, hasPictures }.

import { newChat, textOf } from "./conversation.js";

const BACKUP = "tsllm.backup.";
const FIRST_FORMAT = "tsllm";

// With storage off, even naming localStorage throws.
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

export const backupKey = (page, id) => `${BACKUP}${page}.${id}`;

// Gives its source, or nothing if storage is full or off.
export function writeBackup(page, chat) {
  const source = { area: "localStorage", key: backupKey(page, chat.id), text: textOf(chat), hasPictures: false };
  return attempt(() => (localStorage.setItem(source.key, source.text), source));
}

// Unless another tab has written there since.
export function removeSource({ area, key, text }) {
  attempt(() => window[area].getItem(key) === text && window[area].removeItem(key));
}

// Gives a list of { chat, source }, this tab's own first. What cannot be read stays where it is.
export function readLeftovers() {
  const read = (area, key, parse) =>
    attempt(() => {
      const source = { area, key, text: window[area].getItem(key), hasPictures: key === FIRST_FORMAT };
      return source.text && parse(JSON.parse(source.text)).map((chat) => ({ chat, source }));
    }) || [];
  const backups = attempt(() => Object.keys(localStorage).filter((key) => key.startsWith(BACKUP))) ?? [];
  return [
    ...["sessionStorage", "localStorage"].flatMap((area) => read(area, FIRST_FORMAT, fromFirstFormat)),
    ...backups.flatMap((key) => read("localStorage", key, (chat) => [{ ...newChat(), ...chat }])),
  ];
}

// It held one chat and the one before it, with no dates. A chat's id comes from its content, since several tabs may hold it.
function fromFirstFormat({ messages = [], cleared = null, model = "", fields = {}, pictures = [] }) {
  const { prompt = "", ...settings } = fields;
  const convert = (history, text, attached, updated) => {
    let count = 0;
    const asPictures = (urls = []) => urls.map((url) => ({ id: `old-${++count}`, name: "", url }));
    const chat = { ...newChat({ ...settings, model }), inheritedSystem: "", updated };
    chat.id = `old-${hash(JSON.stringify([history, text, attached, chat.settings]))}`;
    chat.messages = history.map(({ role, content, pictures: urls, thinking = "", note = "" }) =>
      role === "user"
        ? { role, content, pictures: asPictures(urls) }
        : { role, content, thinking, note, isUnfinished: ["Interrupted.", "Stopped."].includes(note) },
    );
    chat.draft = { text, pictures: asPictures(attached) };
    const forgotten = history.filter(({ isForgotten }) => isForgotten).length;
    if (forgotten) chat.leftOut = { model, messages: forgotten, pictures: [] };
    return chat;
  };
  const chat = convert(messages, prompt, pictures, 2), before = cleared && convert(cleared, "", [], 1);
  return before ? [{ ...chat, previous: before.id }, before] : [chat];
}

// FNV-1a, with two multipliers for 64 bits in all.
function hash(text) {
  let first = 0x811c9dc5, second = first;
  for (let at = 0; at < text.length; at++) {
    first = Math.imul(first ^ text.charCodeAt(at), 0x01000193);
    second = Math.imul(second ^ text.charCodeAt(at), 0x5bd1e995);
  }
  return `${first >>> 0}-${second >>> 0}`;
}
