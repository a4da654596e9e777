// Sends the draft, or the last question again, and receives the reply.

import { chatChunks } from "./api.js";
import { allRead, isReading, whyUnread } from "./attachments.js";
import { hasDraft, takeBack } from "./conversation.js";
import { $, counted } from "./dom.js";
import * as models from "./models.js";
import { Problem, report, say, topic } from "./notice.js";
import { ChatRequest } from "./request.js";
import { CHECKED, mark, read } from "./settings.js";
import { chat, events, redraw, save } from "./tab.js";

const DRAW_MILLISECONDS = 60;
const SAVE_MILLISECONDS = 500;

export let running = null; // { controller, ended } of the reply that is being written

export async function stop() {
  running?.controller.abort();
  await running?.ended;
}

export const send = () => ask(false);
export const retry = () => ask(true);

function ask(isRetry) {
  $("prompt").focus();
  if (running || !(isRetry ? chat.messages.length : hasDraft(chat))) return;
  const options = {};
  mark("system");
  for (const name of CHECKED) {
    const { value, problem } = read(name);
    if (problem) return report(new Problem(problem, { field: name })), $(name).focus();
    options[name] = value;
  }
  const reply = { role: "assistant", content: "", thinking: "", note: "", isUnfinished: true };
  if (isRetry) {
    const { earlier = [], ...attempt } = chat.messages.pop();
    reply.earlier = [...earlier, attempt];
  } else {
    chat.messages.push({ role: "user", content: chat.draft.text, pictures: chat.draft.pictures });
    chat.draft = { text: "", pictures: [] };
  }
  chat.messages.push(reply);
  running = { controller: new AbortController() };
  running.ended = exchange(reply, options, running.controller.signal, isRetry);
  save();
  redraw();
  $("log").scrollTop = $("log").scrollHeight;
}

async function exchange(reply, options, signal, isRetry) {
  let failure = null;
  const outcome = await request(reply, options, signal).catch((error) => void (failure = error));
  const again = takeBack(chat) && !isRetry ? send : retry;
  if (failure && signal.aborted) {
    reply.note = "Stopped.";
    say("Stopped.");
  } else if (failure) {
    running.controller.abort(); // or the server would go on with a reply that nobody reads
    const problem = failure instanceof Problem ? failure : new Problem("The server's reply could not be read. Try again.");
    reply.note = "This reply broke off.";
    const steps = problem.steps.map(({ label, run }) => ({ label, run: () => (say(""), run(), save(), redraw(), again()) }));
    if (!steps.length) steps.push({ label: "Try again", run: again });
    report(Object.assign(problem, { steps }));
  } else if (topic !== "pictures") {
    say(outcome);
  }
  running = null;
  $("progress").textContent = "";
  save();
  redraw();
}

async function request(reply, options, signal) {
  const history = chat.messages.slice(0, -1), { pictures } = history.at(-1);
  const wanted = models.expected();
  if (pictures.some(isReading)) {
    say("Reading the pictures.", { about: "reply" });
    const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
    await Promise.race([allRead(pictures), stopped]);
  }
  if (whyUnread(pictures)) {
    const run = () => (chat.draft.pictures = chat.draft.pictures.filter(({ problem }) => !problem));
    const steps = [{ label: "Send without what cannot be read", run }];
    throw new Problem(`The message was not sent. ${whyUnread(pictures)}`, { steps });
  }
  say("Waiting for the reply.", { about: "reply" });
  await models.refresh(signal);
  const card = wanted ? models.cards.find(({ id }) => id === wanted) : models.chosen();
  if (!card) throw new Problem(models.announceGone(wanted), { steps: [{ label: `Send to ${models.chosen().id}`, run() {} }] });
  if (models.chosen() === card) chat.settings.model = card.id;
  const chatRequest = new ChatRequest(chat, history, card, options, signal), body = await chatRequest.body();
  const { reason, usage, summary } = await receive(reply, chatChunks(body, options.key, signal)).catch(async (error) => {
    throw await chatRequest.explain(error);
  });
  const ending = reason === "length" ? whyCut(options, usage, card) : reply.content ? "" : "The model gave no answer.";
  const shrunk = chatRequest.size ? "The pictures were sent in lower quality, to fit one request." : "";
  Object.assign(reply, { note: `${ending} ${shrunk}`.trim(), isUnfinished: false });
  return `${reason === "length" ? "The reply was cut off" : "Done"}${summary ? `: ${summary}` : "."}`;
}

async function receive(reply, chunks) {
  const started = performance.now();
  let drawing = null, reason = null, usage = null, summary = "";
  const draw = () => {
    drawing = null;
    events.dispatchEvent(new Event("tokens"));
    $("progress").textContent = summary;
  };
  try {
    for await (const chunk of chunks) {
      const choice = chunk.choices[0], tokens = chunk.usage?.completion_tokens;
      reply.thinking += choice?.delta.reasoning_content ?? "";
      reply.content += choice?.delta.content ?? "";
      [reason, usage] = [choice?.finish_reason ?? reason, chunk.usage ?? usage];
      if (tokens) summary = `${counted(tokens, "token")}, ${((1000 * tokens) / (performance.now() - started)).toFixed(1)} tokens/s`;
      save({ delay: SAVE_MILLISECONDS });
      drawing ??= setTimeout(draw, DRAW_MILLISECONDS + reply.content.length / 200);
    }
  } finally {
    clearTimeout(drawing);
  }
  return { reason, usage, summary };
}

function whyCut({ max_tokens: limit }, usage, card) {
  if (usage?.total_tokens >= card.max_model_len) return "Cut off: the model's context is full.";
  if (limit) return "Cut off at the token limit. Raise it under Settings.";
  return "Cut off at the server's token limit. Set a higher one under Settings.";
}
