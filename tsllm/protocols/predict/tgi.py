"""`stream` and `details` beside `inputs`, as Hugging Face's containers have them on SageMaker."""

from tsllm.engine.outputs import Update
from tsllm.errors import RequestError
from tsllm.protocols.http import errors
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.reply import Choice, EventReply, Reply, data_events, to_json
from tsllm.protocols.openai.completions import completion_writers
from tsllm.protocols.openai.schemas import CompletionRequest
from tsllm.protocols.served import DEFAULT_MAX_TOKENS, Served


def generate(served: Served, prompt: str, options: Json, *, stream: bool, details: bool) -> Reply:
    start = prompt if options.get("echo") else ""
    request = parse(CompletionRequest, options | {"prompt": prompt, "logprobs": 0, "echo": False})
    if request.n > 1:
        raise RequestError("stream and details take one choice.", "n")
    (writer,) = completion_writers(served, request, DEFAULT_MAX_TOKENS)
    choice = writer.choice

    def token(update: Update) -> Json:
        logprob = update.logprob.logprob if update.logprob else None
        special = update.token_id in served.tokenizer.special_ids
        return {"id": update.token_id, "text": update.text, "logprob": logprob, "special": special}

    def whole() -> bytes:
        tokens = [token(update) for update in choice.updates if update.token_id is not None]
        more = _details(choice) | {"prefill": [], "tokens": tokens}
        return to_json([{"generated_text": start + choice.text, "details": more}])

    def poll() -> bytes:
        updates, events = choice.read(), []
        for index, update in enumerate(updates, len(choice.updates) - len(updates) + 1):
            event: Json = {"index": index, "token": token(update), "generated_text": None, "details": None}
            if update.finish_reason:
                event |= {"generated_text": start + choice.text, "details": _details(choice) if details else None}
            events.append(event)
        return data_events(events)

    return EventReply([choice], poll, errors.TGI.event) if stream else Reply([choice], whole)


def _details(choice: Choice) -> Json:
    generation = choice.generation
    stop = "eos_token" if generation.stop_string is None else "stop_sequence"
    return {
        "finish_reason": "length" if choice.finish_reason == "length" else stop,
        "generated_tokens": generation.num_output_tokens,
        "input_length": generation.num_prompt_tokens,
        "seed": generation.params.seed,
    }
