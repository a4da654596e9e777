// The chat page: its state, and what each control does. Nothing that was typed is lost, not even to a reload.

import { Problem, chatChunks, listModels } from "./api.js";
import { pictureView, readPicture, withPictures } from "./pictures.js";
import { messageView } from "./render.js";
import { CHECKED, mark, read } from "./settings.js";

const $ = (id) => document.getElementById(id);
const KEPT = ["prompt", "system", "temperature", "max_tokens"];
const DRAW_MILLISECONDS = 60;

let state = { messages: [], cleared: null, model: "", fields: {}, pictures: [] }; // the last are not sent yet
let cards = []; // of the models that chat
let running = null; // the AbortController of the reply that is being written

// A tab keeps its own chat, and a new tab starts from the last one saved. The key stays with its tab.
function save() {
  state.fields = Object.fromEntries(KEPT.map((id) => [id, $(id).value]));
  try {
    sessionStorage.tsllmKey = $("key").value;
    localStorage.tsllm = sessionStorage.tsllm = JSON.stringify(state);
  } catch {
    $("progress").textContent = "The browser's storage is full or off, so a reload would lose this chat.";
  }
}

function restore() {
  try {
    $("key").value = sessionStorage.tsllmKey ?? "";
    state = { ...state, ...JSON.parse(sessionStorage.tsllm ?? localStorage.tsllm ?? "{}") };
  } catch {
    return; // storage is off, which save() reports
  }
  for (const id of KEPT) $(id).value = state.fields[id] ?? $(id).value;
  const last = state.messages.at(-1);
  if (last && !last.content && !last.thinking) takeBack(state.messages);
}

function say(text, { isError = false, action = null } = {}) {
  Object.assign($("status"), { textContent: text, className: isError ? "error" : "" });
  Object.assign($("action"), { hidden: !action, textContent: action?.label ?? "", onclick: action?.run ?? null });
}

function draw() {
  const last = state.messages.at(-1), log = $("log");
  log.replaceChildren(...state.messages.map((message) => messageView(message, Boolean(running) && message === last)));
  log.setAttribute("aria-busy", Boolean(running));
  $("send").setAttribute("aria-disabled", Boolean(running));
  $("stop").hidden = !running;
  $("undo").hidden = !state.cleared;
  drawPictures();
}

const mostPictures = () => cards.find(({ id }) => id === $("model").value)?.max_images ?? 0;

function drawPictures() {
  $("attach").hidden = !mostPictures();
  const buttons = state.pictures.map((url, index) => {
    const button = document.createElement("button");
    button.append(pictureView(url, index), "Remove");
    button.onclick = () => (state.pictures.splice(index, 1), drawPictures(), save(), $("prompt").focus());
    return button;
  });
  $("pictures").replaceChildren(...buttons);
}

async function attach(files) {
  try {
    for (const file of files) {
      if (!mostPictures()) throw new Problem("This model takes no pictures.");
      if (state.pictures.length >= mostPictures()) throw new Problem(`This model takes up to ${mostPictures()} pictures.`);
      const url = await readPicture(file);
      state.pictures.push(url);
    }
    if (!running) say("");
  } catch (error) {
    report(error);
  }
  drawPictures();
  save();
}

function keepingTheEndInSight(change, always = false) {
  const log = $("log"), isFollowing = always || log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

// A message that got no reply returns to the box, in front of whatever has been typed since.
function takeBack(messages) {
  const [question] = messages.splice(-2);
  $("prompt").value = [question.content, $("prompt").value].filter(Boolean).join("\n\n");
  state.pictures.unshift(...(question.pictures ?? []));
}

function showSetting(name, problem) {
  $("settings").open = true;
  mark(name, problem);
  say(problem, { isError: true });
}

function report(error, retry) {
  if (error.code === "key") return showSetting("key", error.message);
  if (["context_length_exceeded", "too_many_images"].includes(error.code)) return reportFullContext();
  const message = error instanceof Problem ? error.message : "The server's reply could not be read. Try again.";
  say(message, { isError: true, action: retry && { label: "Try again", run: retry } });
}

function reportFullContext() {
  const sent = state.messages.filter((message) => !message.isForgotten);
  const limit = $("max_tokens").value.trim() ? " Or lower the token limit under Settings." : "";
  const forget = () => {
    for (const message of sent.slice(0, 2 * Math.ceil(sent.length / 4))) message.isForgotten = true;
    send();
  };
  if (!sent.length) return say(`This does not fit the model's context. Shorten the message.${limit}`, { isError: true });
  const action = { label: "Send without the oldest messages", run: forget };
  say(`This chat no longer fits the model's context. Leave some out, or start a new chat.${limit}`, { isError: true, action });
}

async function findModels() {
  const { value: key, problem } = read("key");
  if (problem) throw new Problem(problem, "key");
  cards = await listModels(key);
  $("model").replaceChildren(...cards.map(({ id }) => new Option(id, id, false, id === state.model)));
  drawPictures();
  if (!cards.length) throw new Problem("This server has no model that chats. Its models embed or rerank.");
}

async function connect() {
  try {
    await findModels();
    if (!running && $("status").className) say("");
  } catch (error) {
    report(error, connect);
  }
}

async function write(reply, history, { key, ...options }, signal) {
  if (!$("model").value) await findModels();
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const sent = history.filter((message) => !message.isForgotten).map(withPictures);
  const body = { model: $("model").value, messages: [...system, ...sent], ...options };
  body.stream_options = { include_usage: true, continuous_usage_stats: true };
  const started = performance.now();
  let drawing = null, summary = "", reason = null;
  const redraw = () => {
    drawing = null;
    if (signal.aborted || !running) return;
    keepingTheEndInSight(() => $("log").lastChild.replaceWith(messageView(reply, true)));
    $("progress").textContent = summary;
  };
  for await (const chunk of chatChunks(body, key, signal)) {
    const choice = chunk.choices[0], tokens = chunk.usage?.completion_tokens;
    reply.thinking += choice?.delta.reasoning_content ?? "";
    reply.content += choice?.delta.content ?? "";
    reason = choice?.finish_reason ?? reason;
    if (tokens) summary = `${tokens} tokens, ${((1000 * tokens) / (performance.now() - started)).toFixed(1)} tokens/s`;
    drawing ??= setTimeout(redraw, DRAW_MILLISECONDS + reply.content.length / 200);
  }
  clearTimeout(drawing);
  const cut = options.max_tokens ? "Cut off at the token limit. Raise it under Settings." : "Cut off: the model's context is full.";
  reply.note = reason === "length" ? cut : reply.content ? "" : "The model gave no answer.";
  return `${reason === "length" ? "The reply was cut off" : "Done"}: ${summary}`;
}

async function send() {
  $("prompt").focus();
  const text = $("prompt").value, options = {};
  if (running || !(text.trim() || state.pictures.length)) return;
  for (const name of CHECKED) {
    const { value, problem } = read(name);
    if (problem) return showSetting(name, problem), $(name).focus();
    options[name] = value;
  }
  const { messages } = state, history = [...messages, { role: "user", content: text, pictures: state.pictures.splice(0) }];
  const reply = { role: "assistant", content: "", thinking: "", note: "Interrupted." };
  const { signal } = (running = new AbortController());
  messages.push(history.at(-1), reply);
  $("prompt").value = "";
  say("Waiting for the reply.");
  keepingTheEndInSight(draw, true);
  save();

  let failure = null;
  const outcome = await write(reply, history, options, signal).catch((error) => void (failure = error));
  const isEmpty = failure && !reply.content && !reply.thinking;
  if (isEmpty) takeBack(messages);
  if (signal.aborted) reply.note = "Stopped.";
  running = null;
  $("progress").textContent = "";
  if (messages === state.messages) {
    if (failure && !signal.aborted) report(failure, isEmpty ? send : null);
    else say(outcome ?? "Stopped.");
  }
  keepingTheEndInSight(draw);
  save();
}

// New chat and Undo both swap the chat with the one that is put aside, so neither can lose it.
function swap(next, notice) {
  running?.abort();
  if (state.messages.length || next === state.cleared) state.cleared = state.messages.length ? state.messages : null;
  state.messages = next;
  say(notice);
  keepingTheEndInSight(draw, true);
  save();
  $("prompt").focus();
}

$("form").onsubmit = (event) => (event.preventDefault(), send());
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => (running?.abort(), $("prompt").focus());
$("clear").onclick = () => swap([], state.messages.length ? "New chat. Undo brings the last one back." : "");
$("undo").onclick = () => swap(state.cleared, "");
$("model").onchange = () => ((state.model = $("model").value), drawPictures(), save());
$("attach").onclick = () => $("file").click();
$("file").onchange = () => (attach([...$("file").files]), ($("file").value = ""));
$("prompt").onpaste = ({ clipboardData }) => void (clipboardData.types.includes("text/plain") || attach([...clipboardData.files]));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => event.dataTransfer.files.length && (event.preventDefault(), attach([...event.dataTransfer.files])));
$("key").onchange = connect;
for (const name of ["temperature", "max_tokens"]) {
  $(name).onchange = () => read(name).problem || running || say("");
}
for (const id of [...KEPT, "key"]) $(id).oninput = save;
addEventListener("pagehide", save);

restore();
keepingTheEndInSight(draw, true);
connect();
