// Moves between chats: New chat, the way back, and the list of all that the browser keeps.

import { allRead } from "./attachments.js";
import { asMarkdown, hasDraft, isBlank, newChat, picturesOf, prependToDraft, takeBack, titleOf } from "./conversation.js";
import { $, button, counted, element } from "./dom.js";
import { sayIfReplaced } from "./models.js";
import { say } from "./notice.js";
import { stop } from "./reply.js";
import { CHECKED, mark } from "./settings.js";
import * as store from "./store.js";
import { chat, redraw, save, show } from "./tab.js";

export const UNREADABLE = "The browser's storage is off or failing, so saved chats cannot be read.";
const FIRST_DATE = 1000; // chats of the first format have only an order

// A reply and a picture that are still arriving belong to the chat that is open.
async function settle() {
  await stop();
  await allRead(picturesOf(chat));
}

function enter(next, text = "") {
  show(next);
  takeBack(next);
  for (const name of ["system", ...CHECKED]) mark(name);
  say(text);
  sayIfReplaced();
  redraw();
  $("log").scrollTop = $("log").scrollHeight;
  $("prompt").focus();
}

// The new place is saved first, so that storage has the draft at every moment.
function enterWithDraft(next, text) {
  const left = chat, isMoved = hasDraft(left);
  takeBack(next);
  if (isMoved) prependToDraft(next, left.draft);
  enter(next, text);
  if (isMoved || !next.updated) save();
  if (!isMoved) return;
  left.draft = { text: "", pictures: [] };
  store.save(left, { updated: left.updated });
}

export async function startChat() {
  await settle();
  if (!chat.messages.length) return $("prompt").focus();
  enterWithDraft({ ...newChat(chat.settings), previous: chat.id }, "New chat. The last one is kept under Chats.");
}

// The newest version of a chat from the list, with its pictures.
async function fetchChat(listed) {
  const { chats, error } = await store.list();
  const found = chats.includes(listed) ? listed : chats.find(({ id }) => id === listed.id);
  if (!found) throw new Error(error ? UNREADABLE : "That chat has been deleted.");
  return store.load(found).catch(() => Promise.reject(new Error(UNREADABLE)));
}

export async function goBack() {
  await settle();
  await fetchChat({ id: chat.previous }).then(enterWithDraft, ({ message }) => say(message, { isError: true }));
}

export function download(whole) {
  const href = URL.createObjectURL(new Blob([asMarkdown(whole)], { type: "text/markdown" }));
  const name = titleOf(whole).match(/[\p{L}\p{N}]+/gu)?.slice(0, 6).join("-") ?? "chat";
  Object.assign(document.createElement("a"), { href, download: `${name}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

async function open(listed) {
  await settle();
  const next = await fetchChat(listed);
  $("chats").close();
  enter(next);
}

async function remove(listed, row) {
  if (listed.id === chat.id) await settle();
  const whole = await fetchChat(listed);
  if (whole.id === chat.id) enter(newChat({ ...chat.settings, system: "" }));
  await store.remove(whole, chat).catch(() => {
    throw new Error("The browser's storage is failing, so the chat was not deleted.");
  });
  const undo = button("Undo", async () => {
    await store.save(whole, { updated: whole.updated });
    fill(row, whole);
    row.firstChild.focus();
  }, { label: `Undo deleting ${titleOf(whole)}` });
  row.replaceChildren(element("span", "open caption", `Deleted: ${titleOf(whole)}`), undo);
  undo.focus();
}

function fill(row, listed) {
  const title = titleOf(listed), pictures = picturesOf(listed).length;
  const action = (text, run, className = "quiet") => {
    const reporting = () => run().catch(({ message }) => ($("chats-status").textContent = message));
    return button(text, reporting, { className, label: text && `${text} ${title}` });
  };
  const facts = [
    listed.updated > FIRST_DATE && new Date(listed.updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    listed.messages.length && counted(listed.messages.length, "message"),
    pictures && counted(pictures, "picture"),
    hasDraft(listed) && "a draft",
    listed.isCopy && "a copy",
    store.risks().some((risk) => risk.chat === listed && risk.error) && "not saved",
  ];
  const opener = action("", () => open(listed), "open");
  opener.append(element("span", "", title), element("span", "caption", facts.filter(Boolean).join(" · ")));
  opener.setAttribute("aria-current", listed.id === chat.id);
  const downloader = action("Download", async () => download(await fetchChat(listed)));
  row.replaceChildren(opener, downloader, action("Delete", () => remove(listed, row)));
  return row;
}

export async function showChats() {
  const { chats, error } = await store.list();
  const rows = chats.filter((each) => !isBlank(each)).map((each) => fill(element("li", ""), each));
  $("chat-list").replaceChildren(...rows);
  $("chats-status").textContent = error ? UNREADABLE : rows.length ? "" : "There are none yet.";
  $("chats").showModal();
}
