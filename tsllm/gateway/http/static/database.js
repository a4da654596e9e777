// Chats in IndexedDB. Pictures are records of their own, so a keystroke does not write them again, and a picture that
// does not fit does not keep the text from being saved.

import { includes, isBlank, newId, picturesOf, textOf } from "./conversation.js";

const OPEN_MILLISECONDS = 10000;

let connection = null;

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("tsllm", 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("chats", { keyPath: "id" });
      request.result.createObjectStore("pictures"); // data URLs, by [the chat's id, the picture's id]
    };
    request.onsuccess = () => {
      request.result.onclose = () => (connection = null); // the site's data was cleared
      resolve(request.result);
    };
    request.onerror = () => reject(request.error);
    setTimeout(() => reject(new Error("The database did not open.")), OPEN_MILLISECONDS);
  });
}

// Resolves once `work` is committed. After a failure, the next transaction connects again.
async function transact(mode, work) {
  try {
    const transaction = (await (connection ??= connect())).transaction(["chats", "pictures"], mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("The transaction was aborted."));
    });
    const [result] = await Promise.all([work(transaction.objectStore("chats"), transaction.objectStore("pictures")), committed]);
    return result;
  } catch (error) {
    connection?.then((database) => database.close(), () => {});
    connection = null;
    throw error;
  }
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const keysOfChat = (id) => IDBKeyRange.bound([id], [id, []]);

export const readChats = () => transact("readonly", (chats) => resultOf(chats.getAll()));

// Gives the chat's pictures their URLs.
export function readPictures(chat) {
  return transact("readonly", async (_, pictures) => {
    for (const picture of picturesOf(chat)) picture.url ??= await resultOf(pictures.get([chat.id, picture.id]));
  });
}

// Never writes over a change that `chat` lacks: if another tab has made one, `chat` gets a new id and is saved as a copy.
// Gives the ids of the pictures that are still to be written.
export function writeText(chat) {
  return transact("readwrite", async (chats, pictures) => {
    let stored = await resultOf(chats.get(chat.id));
    if (!stored || !includes(stored.clock, chat.clock)) {
      if (stored && !includes(chat.clock, stored.clock)) Object.assign(chat, { id: newId(), isCopy: true });
      chats.put((stored = JSON.parse(textOf(chat))));
    }
    const missing = new Set(picturesOf(stored).map(({ id }) => id));
    for (const key of await resultOf(pictures.getAllKeys(keysOfChat(chat.id)))) {
      if (!missing.delete(key[1])) pictures.delete(key);
    }
    return missing;
  });
}

export function writePicture(chat, { id, url }) {
  return transact("readwrite", (_, pictures) => void pictures.put(url, [chat.id, id]));
}

// Blank chats go too. No list shows them, and they may hold the deleted chat's system prompt.
export function deleteChat(id, keptId) {
  return transact("readwrite", async (chats, pictures) => {
    for (const chat of await resultOf(chats.getAll())) {
      if (chat.id === id || (isBlank(chat) && chat.id !== keptId)) chats.delete(chat.id);
    }
    pictures.delete(keysOfChat(id));
  });
}
