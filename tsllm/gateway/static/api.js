// Calls to the server. Every failure becomes a Problem whose message says what to do.

export class Problem extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

const unreachable = () => new Problem("The server does not answer. Check that tsllm serve is running, and try again.");
const cutShort = () => new Problem("The connection broke during the reply. Check the server, and try again.");

function problemFor(status, error, key) {
  if (status === 401) {
    const message = key ? "The server does not accept this API key. Correct it" : "Enter the server's API key";
    return new Problem(`${message} under Settings.`, "key");
  }
  if (status === 429) return new Problem("The server is busy. Wait a moment, and try again.");
  if (status === 503) return new Problem("The server is starting or stopping. Wait a moment, and try again.");
  if (status === 413) return new Problem("", "context_length_exceeded");
  if (typeof error?.message !== "string") {
    return new Problem(`A proxy or the server answered with status ${status}. Check that the server is up, and try again.`);
  }
  return new Problem(status >= 500 ? `${error.message} The server's log may say more.` : error.message, error.code);
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : unreachable();
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw problemFor(response.status, body?.error, key);
}

export async function listModels(key) {
  const body = await (await call("v1/models", key)).json().catch(() => null);
  if (!Array.isArray(body?.data)) throw new Problem("Something other than tsllm answered. Reload the page.");
  return body.data.filter(({ task = "generate" }) => task === "generate");
}

export async function* chatChunks(body, key, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const response = await call("v1/chat/completions", key, options);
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
      if (chunk.error) throw problemFor(500, chunk.error, key);
      yield chunk;
    }
  }
}
