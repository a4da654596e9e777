// Makes a chat into a request that the model takes, or finds out why none fits.
//
// Nothing is left out unless the user takes a step that says so. A step only marks what is not sent to one model: it stays
// in the chat, and "Include again" takes the marks away.

import { MAX_BODY_BYTES, countTokens } from "./api.js";
import { leftOutFor, picturesIn } from "./conversation.js";
import { counted } from "./dom.js";
import { cards, mostPictures } from "./models.js";
import { Problem } from "./notice.js";
import { SIZES, urlAt } from "./pictures.js";

const STREAMED = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
const NO_PICTURE = "(A picture was left out.)"; // in place of a message that had nothing else

const bytesOf = (body) => new Blob([JSON.stringify(body)]).size;
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(bytes < 1e6 ? 2 : 1)} MB`;

// `history` ends with the question. Each step's `run` changes the chat, and the caller then sends it again.
export class ChatRequest {
  size = 0; // of its pictures, as an index in SIZES

  constructor(chat, history, card, { key, ...options }, signal) {
    Object.assign(this, { chat, history, card, key, options, signal, leftOut: leftOutFor(chat, card.id) });
  }

  async body() {
    this.#checkPictures();
    if (this.options.max_tokens >= this.card.max_model_len) {
      throw this.#limitProblem(`does not fit ${this.card.id}, whose whole context is ${counted(this.card.max_model_len, "token")}`);
    }
    const mostBytes = this.#pictures().length ? (this.chat.mostBytes ?? MAX_BODY_BYTES) : MAX_BODY_BYTES;
    for (; ; this.size++) {
      const body = await this.#bodyFrom(this.leftOut.messages), isLast = !this.#canShrink();
      if (bytesOf(body) <= (isLast ? MAX_BODY_BYTES : mostBytes)) return body;
      if (isLast) throw await this.#tooLarge(MAX_BODY_BYTES);
    }
  }

  // The true cause of the server's refusal.
  async explain(problem) {
    if (problem.code === "too_large") return this.#tooLarge(null);
    if (problem.code !== "context_length_exceeded") return problem;
    return (await this.#tooLong().catch(() => null)) ?? problem;
  }

  #pictures(messages = this.history.slice(this.leftOut.messages)) {
    return picturesIn(messages).filter(({ id }) => !this.leftOut.pictures.includes(id));
  }

  #canShrink() {
    return this.#pictures().length > 0 && this.size < SIZES.length - 1;
  }

  async #bodyFrom(first) {
    const { system } = this.chat.settings, messages = system.trim() ? [{ role: "system", content: system }] : [];
    for (const message of this.history.slice(first)) {
      const { role, content } = message, parts = [];
      for (const picture of this.#pictures([message])) {
        parts.push({ type: "image_url", image_url: { url: await urlAt(picture, this.size) } });
      }
      if (parts.length) messages.push({ role, content: [...parts, ...(content ? [{ type: "text", text: content }] : [])] });
      else messages.push({ role, content: content || (message.pictures?.length ? NO_PICTURE : "") });
    }
    return { model: this.card.id, messages, ...this.options, ...STREAMED };
  }

  #withoutPictures(label, pictures) {
    const leftOut = { ...this.leftOut, pictures: [...this.leftOut.pictures, ...pictures.map(({ id }) => id)] };
    return { label, run: () => (this.chat.leftOut = leftOut) };
  }

  // Leaves out as few whole turns as it takes for `fits(first message)` to hold. Gives nothing if no number will do.
  async #withoutOldest(fits) {
    let tooFew = this.leftOut.messages, enough = this.history.length - 1;
    if (tooFew >= enough || !(await fits(enough))) return [];
    while (enough - tooFew > 2) {
      const middle = tooFew + 2 * Math.floor((enough - tooFew) / 4);
      if (await fits(middle)) enough = middle;
      else tooFew = middle;
    }
    return [{ label: "Send without the oldest messages", run: () => (this.chat.leftOut = { ...this.leftOut, messages: enough }) }];
  }

  #checkPictures() {
    const pictures = this.#pictures(), missing = pictures.filter(({ url }) => !url);
    if (missing.length) {
      const it = missing.length > 1 ? "them" : "it", steps = [this.#withoutPictures(`Send without ${it}`, missing)];
      const message = `The browser had not saved ${counted(missing.length, "picture")} of this chat when the page was closed.`;
      throw new Problem(`${message} Attach ${it} again, or go on without ${it}.`, { steps });
    }
    const most = mostPictures(this.card), excess = pictures.length - most;
    if (excess <= 0) return;
    const which = !most ? "" : excess > 1 ? `${excess} oldest ` : "oldest ";
    const steps = [this.#withoutPictures(`Send without the ${which}picture${excess > 1 ? "s" : ""}`, pictures.slice(0, excess))];
    const other = cards.find((card) => card.max_images >= picturesIn(this.history).length);
    if (other) steps.push({ label: `Send to ${other.id}`, run: () => (this.chat.settings.model = other.id) });
    const takes = most ? `up to ${counted(most, "picture")} in a chat` : "no pictures";
    throw new Problem(`${this.card.id} takes ${takes}, and this chat has ${pictures.length}.`, { steps });
  }

  #limitProblem(why, more = []) {
    const steps = [{ label: "Clear the limit and send", run: () => (this.chat.settings.max_tokens = "") }, ...more];
    const message = `The token limit of ${this.options.max_tokens} ${why}. Lower it, or clear it.`;
    return new Problem(message, { field: "max_tokens", hint: "Too high.", steps });
  }

  // `limit` is null if the request was under the server's, so that a proxy must have refused it.
  async #tooLarge(limit) {
    const bytes = bytesOf(await this.#bodyFrom(this.leftOut.messages)), goal = limit ?? Math.floor(bytes / 2);
    const steps = await this.#withoutOldest(async (first) => {
      const left = bytesOf(await this.#bodyFrom(first));
      return left <= goal || (!limit && first === this.history.length - 1);
    });
    if (this.#canShrink()) steps.unshift({ label: "Send with smaller pictures", run: () => (this.chat.mostBytes = goal) });
    const cause = limit ? `the server takes ${megabytes(limit)}` : "a proxy in front of the server refuses that much";
    const advice = steps.length ? "" : this.#pictures().length ? " Shorten the message, or remove a picture." : " Shorten the message.";
    return new Problem(`With this message the chat is ${megabytes(bytes)}, and ${cause}.${advice}`, { steps });
  }

  // The server counts the tokens, to tell the token limit, the history, the system prompt and the message apart.
  async #tooLong() {
    const { id, max_model_len: context } = this.card, limit = this.options.max_tokens, last = this.history.length - 1;
    const count = (messages) => countTokens(id, messages, this.key, this.signal);
    const countFrom = async (first) => count((await this.#bodyFrom(first)).messages);
    const whole = await countFrom(this.leftOut.messages), holds = `${id}'s context of ${counted(context, "token")}`;
    if (whole + (limit ?? 1) <= context) return null; // the model has just been replaced
    if (whole < context) {
      const why = `is more than the ${(context - whole).toLocaleString("en")} that this chat leaves of ${holds}`;
      return this.#limitProblem(why, await this.#withoutOldest(async (first) => (await countFrom(first)) + limit <= context));
    }
    const alone = await countFrom(last);
    if (alone < context) {
      const most = Math.max(alone, context - (limit ?? Math.ceil(context / 4))); // which leaves room for the reply
      const steps = await this.#withoutOldest(async (first) => (await countFrom(first)) <= most);
      return new Problem(`This chat no longer fits ${holds}. Send less of it, which deletes nothing, or start a new chat.`, { steps });
    }
    const question = (await this.#bodyFrom(last)).messages.slice(-1), own = await count(question);
    if (own < context && alone - own > own) {
      const message = `The system prompt leaves no room for the message in ${holds}. Shorten it.`;
      return new Problem(message, { field: "system", hint: "Too long." });
    }
    const has = own < context ? "with the system prompt " : "";
    const step = this.#pictures([this.history[last]]).length ? "Remove a picture, or shorten it" : "Shorten it";
    return new Problem(`This message ${has}is too long for ${holds}, even in a new chat. ${step}.`);
  }
}
