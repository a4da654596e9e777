"""What OpenAI's completions and chat replies share. An unstreamed reply is the streamed one, joined."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

from tsllm.engine.outputs import Update
from tsllm.errors import RequestError
from tsllm.protocols.reply import Choice, EventReply, Reply, to_json
from tsllm.protocols.schemas import GeneratingRequest

Json = dict[str, Any]


class Writer(Protocol):
    """Writes one choice."""

    choice: Choice

    def deltas(self, update: Update) -> list[Json]:
        """The entries of `choices` for this update's events, without their index."""
        ...

    def join(self, deltas: list[Json]) -> Json: ...


def whole_choice(writer: Writer) -> Json:
    return writer.join([delta for update in writer.choice.updates for delta in writer.deltas(update)])


def openai_reply(request: GeneratingRequest, model: str, writers: Sequence[Writer], *, chat: bool) -> Reply:
    if request.stream_options and not request.stream:
        raise RequestError("stream_options needs stream to be true.", "stream_options")
    kind = ("chat.completion.chunk" if request.stream else "chat.completion") if chat else "text_completion"
    reply_id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
    head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}
    choices = [writer.choice for writer in writers]

    def whole() -> bytes:
        joined = [{"index": index, **whole_choice(writer)} for index, writer in enumerate(writers)]
        return to_json({**head, "choices": joined, "usage": _usage(choices, request.n)})

    if not request.stream:
        return Reply(choices, whole)

    with_usage = request.stream_options is not None and request.stream_options.include_usage
    tail = {"usage": None} if with_usage else {}

    def poll() -> list[Json]:
        return [
            {**head, "choices": [{"index": index, **delta}], **tail}
            for index, writer in enumerate(writers)
            for update in writer.choice.read()
            for delta in writer.deltas(update)
        ]

    def closing() -> list[Json]:
        return [{**head, "choices": [], "usage": _usage(choices, request.n)}] if with_usage else []

    return EventReply(choices, poll, closing)


def _usage(choices: Sequence[Choice], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = [choice.generation for choice in choices[::n]]
    prompt = sum(generation.num_prompt_tokens for generation in firsts)
    completion = sum(choice.generation.num_output_tokens for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(generation.num_cached_tokens or 0 for generation in firsts)},
    }


def token_text(data: bytes) -> str:
    """OpenAI's spelling of a token, which may be part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
