// The chat page: what each control does, and the start.

import { attach, drawAttachments, paste } from "./attachments.js";
import { isBlank, takeBack } from "./conversation.js";
import { $ } from "./dom.js";
import { attempt } from "./leftovers.js";
import { UNREADABLE, download, goBack, showChats, startChat } from "./library.js";
import { drawLog, drawTokens, following, holdTheEnd } from "./log.js";
import { connect, drawModels, watch } from "./models.js";
import * as notice from "./notice.js";
import { running, send, stop } from "./reply.js";
import { beforeUnload, drawSaving } from "./saving.js";
import { SAVED, mark, read } from "./settings.js";
import * as store from "./store.js";
import { chat, events, redraw, restore, save } from "./tab.js";

const COMPOSING = 229; // Safari's only sign that an Enter ends the composition of a character

function draw() {
  const follow = following();
  for (const [id, text] of [["prompt", chat.draft.text], ...SAVED.map((name) => [name, chat.settings[name]])]) {
    if ($(id).value !== text) $(id).value = text;
  }
  drawModels();
  drawLog();
  drawAttachments();
  drawSaving();
  $("send").setAttribute("aria-disabled", Boolean(running));
  if (!running && document.activeElement === $("stop")) $("prompt").focus();
  $("stop").hidden = !running;
  $("undo").hidden = !chat.previous || chat.messages.length > 0;
  follow();
}

// Storage answers after the page is shown. Whatever has been typed by then is kept as well.
async function start() {
  $("key").value ||= attempt(() => sessionStorage.tsllmKey) ?? "";
  const isRead = await restore(), typed = $("prompt").value;
  const edited = SAVED.filter((name) => $(name).value !== $(name).defaultValue);
  const count = chat.messages.length;
  if (takeBack(chat) && chat.messages.length < count) notice.say("The last message had no reply yet, so it is back in the box.");
  if (!isRead && isBlank(chat)) notice.say(UNREADABLE);
  if (typed) chat.draft.text = [chat.draft.text, typed].filter(Boolean).join("\n\n");
  for (const name of edited) chat.settings[name] = $(name).value;
  if (typed || edited.length) save();
  events.addEventListener("change", draw);
  draw();
  $("log").scrollTop = $("log").scrollHeight;
  $("prompt").addEventListener("input", () => ((chat.draft.text = $("prompt").value), save()));
  for (const name of SAVED) $(name).addEventListener("input", () => ((chat.settings[name] = $(name).value), save()));
}

holdTheEnd();
const started = start();
const onceStarted = (action) => () => void started.then(action);

events.addEventListener("tokens", drawTokens);
store.events.addEventListener("saved", drawSaving);

$("form").onsubmit = (event) => (event.preventDefault(), void started.then(send));
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === COMPOSING) return;
  event.preventDefault();
  started.then(send);
};
$("stop").onclick = stop;
$("clear").onclick = onceStarted(startChat);
$("undo").onclick = goBack;
$("show-chats").onclick = onceStarted(showChats);
$("close-chats").onclick = () => $("chats").close();
$("download").onclick = () => download(chat);
$("send-all").onclick = () => ((chat.leftOut = null), save(), redraw(), $("prompt").focus());
$("model").onchange = () => {
  chat.settings.model = $("model").value;
  if (!running) notice.say(""); // its steps were for the other model
  mark("max_tokens");
  save();
  redraw();
};

const attachOnceStarted = (files, chosen = [...files]) => started.then(() => attach(chosen));
$("attach").onclick = () => $("file").click();
$("file").onchange = () => (attachOnceStarted($("file").files), ($("file").value = ""));
$("prompt").onpaste = (event) => paste(event.clipboardData, attachOnceStarted);
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachOnceStarted(event.dataTransfer.files);
});

$("key").oninput = () => attempt(() => (sessionStorage.tsllmKey = $("key").value));
$("key").onchange = onceStarted(connect);
$("system").onchange = () => mark("system");
for (const name of ["temperature", "max_tokens"]) {
  // A notice with steps stays, since the click that ends this edit may be meant for one of them.
  $(name).onchange = () => void (read(name).problem || $("steps").firstChild || notice.clear(name));
}

$("model").onfocus = onceStarted(connect);
for (const name of ["focus", "online"]) addEventListener(name, onceStarted(connect));
document.addEventListener("visibilitychange", () => (document.hidden ? store.backUpAll() : started.then(connect)));
addEventListener("beforeunload", beforeUnload);
addEventListener("pagehide", store.backUpAll);
started.then(connect).then(watch);
