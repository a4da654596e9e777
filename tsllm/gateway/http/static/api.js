// Calls to the server. Every failure becomes a Problem whose message gives the cause and says what to do.

import { Problem } from "./notice.js";

export const MAX_BODY_BYTES = 6553500; // the gateway's

const notOurs = () => new Problem("Something other than tsllm answered, such as a proxy's sign-in page. Reload the page.");
const cutShort = () => new Problem("The connection broke during the reply. Check the server, and try again.");

function unreachable() {
  const step = navigator.onLine ? "Check that tsllm serve is running" : "This device is offline. Connect it";
  return new Problem(`The server does not answer. ${step}, and try again.`, { topic: "down" });
}

function problemFor(status, error, key) {
  if (status === 413) return new Problem("The request is too large for the server or a proxy.", { code: "too_large" });
  if (status === 429) return new Problem("The server is busy. Wait a moment, and try again.");
  if (status === 408) return new Problem("The connection is too slow: the request did not arrive in time. Try again.");
  if (typeof error?.message !== "string") {
    const step = [401, 403].includes(status) ? "Reload the page, and sign in if it asks" : "Check that the server is up, and try again";
    return new Problem(`A proxy or the server answered with status ${status}. ${step}.`, { topic: "down" });
  }
  if (status === 401) {
    const message = key ? "The server does not accept this API key. Correct it" : "Enter the server's API key";
    return new Problem(`${message} under Settings.`, { field: "key" });
  }
  if (status === 403 && error.message.includes("--allowed-origins")) {
    return new Problem(
      `This server has no API key, so it refuses a page at ${location.host}. Open the page at localhost or at the ` +
        `server's IP address, or start the server with --allowed-origins ${location.origin}.`,
    );
  }
  if (status === 503) {
    return new Problem("The server or its model is starting or stopping. Wait a moment, and try again.", { topic: "down" });
  }
  return new Problem(status >= 500 ? `${error.message} The server's log may say more.` : error.message, { code: error.code });
}

async function call(path, key, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { headers, signal, cache: "no-store", ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const response = await fetch(path, options).catch((error) => {
    throw signal?.aborted ? error : unreachable();
  });
  if (!response.ok) throw problemFor(response.status, (await response.json().catch(() => null))?.error, key);
  if (response.headers.get("Content-Type")?.startsWith("text/html")) throw notOurs();
  return response;
}

// The server does not log this call, so it may be made often.
export function isReady(milliseconds) {
  return fetch("ready", { cache: "no-store", signal: AbortSignal.timeout(milliseconds) }).then(({ ok }) => ok, () => false);
}

export async function listModels(key, signal) {
  const body = await (await call("v1/models", key, null, signal)).json().catch(() => null);
  if (!Array.isArray(body?.data)) throw notOurs();
  return body.data.filter(({ task = "generate" }) => task === "generate");
}

// Of a chat's prompt. Infinity stands for more than the server is willing to count.
export async function countTokens(model, messages, key, signal) {
  try {
    return (await (await call("v1/tokenize", key, { model, messages }, signal)).json()).count;
  } catch (error) {
    if (["context_length_exceeded", "too_large"].includes(error.code)) return Infinity;
    throw error;
  }
}

export async function* chatChunks(body, key, signal) {
  const response = await call("v1/chat/completions", key, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch((error) => {
      throw signal.aborted ? error : cutShort();
    });
    if (done) throw cutShort();
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw problemFor(chunk.error.type === "invalid_request_error" ? 400 : 500, chunk.error, key);
      yield chunk;
    }
  }
}
