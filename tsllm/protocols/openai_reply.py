"""What OpenAI's completions and chat replies share. An unstreamed reply is the streamed one, joined."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Protocol

from tsllm.engine.outputs import Update
from tsllm.protocols import errors
from tsllm.protocols.fields import Json
from tsllm.protocols.reply import END_OF_EVENTS, Choice, EventReply, Reply, data_events, to_json
from tsllm.protocols.schemas import GeneratingRequest, StreamOptions


class Writer(Protocol):
    """Writes one choice."""

    choice: Choice

    def deltas(self, update: Update) -> list[Json]:
        """The entries of `choices` for this update's events, without their index."""
        ...

    def join(self, deltas: list[Json]) -> Json: ...


def whole_choice(writer: Writer) -> Json:
    return writer.join([delta for update in writer.choice.updates for delta in writer.deltas(update)])


def openai_reply(
    request: GeneratingRequest,
    model: str,
    writers: Sequence[Writer],
    *,
    reasoning_tokens: Callable[[], int] | None = None,
) -> Reply:
    """A chat's reply if it has `reasoning_tokens` to count, and else a completion's."""
    chat = reasoning_tokens is not None
    kind = ("chat.completion.chunk" if request.stream else "chat.completion") if chat else "text_completion"
    reply_id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
    head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}
    choices = [writer.choice for writer in writers]
    firsts = [choice.generation for choice in choices[:: request.n]]  # a prompt counts once
    prompt_tokens = sum(generation.num_prompt_tokens for generation in firsts)

    def usage(completion_tokens: int) -> Json:
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        cached = sum(generation.num_cached_tokens or 0 for generation in firsts)
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens()}} if reasoning_tokens else {}
        return {
            **counts,
            "total_tokens": sum(counts.values()),
            "prompt_tokens_details": {"cached_tokens": cached},
            **details,
        }

    def whole() -> bytes:
        joined = [{"index": index, **whole_choice(writer)} for index, writer in enumerate(writers)]
        written = sum(choice.generation.num_output_tokens for choice in choices)
        return to_json({**head, "choices": joined, "usage": usage(written)})

    if not request.stream:
        return Reply(choices, whole).named(reply_id)

    options = request.stream_options or StreamOptions()
    tail = {"usage": None} if options.include_usage else {}
    num_sent = 0

    def poll() -> bytes:
        nonlocal num_sent
        chunks = []
        for index, writer in enumerate(writers):
            for update in writer.choice.read():
                num_sent += update.token_id is not None
                for delta in writer.deltas(update):
                    counts = {"usage": usage(num_sent)} if options.continuous_usage_stats else tail
                    chunks.append({**head, "choices": [{"index": index, **delta}], **counts})
        return data_events(chunks)

    def closing() -> bytes:
        last = [{**head, "choices": [], "usage": usage(num_sent)}] if options.include_usage else []
        return data_events(last) + END_OF_EVENTS

    return EventReply(choices, poll, errors.OPENAI.event, closing).named(reply_id)


def token_text(data: bytes) -> str:
    """OpenAI's spelling of a token, which may be part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
