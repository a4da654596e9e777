"""What OpenAI's completions and chat replies share. An unstreamed reply is the streamed one, joined."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from tsllm.engine.outputs import Update
from tsllm.protocols.http import errors
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.json_list import JsonList, encode_with_lists
from tsllm.protocols.http.limits import check_reply_bytes
from tsllm.protocols.http.reply import END_OF_EVENTS, Choice, EventReply, Reply, data_events, to_json
from tsllm.protocols.openai.schemas import GeneratingRequest, StreamOptions

# A drain stops once it is past one of these, so that a large reply does not hold up the others' frames.
_DRAIN_BYTES = 2 << 20
_DRAIN_TOKENS = 20_000


class Writer(Protocol):
    """Writes one choice."""

    choice: Choice

    def deltas(self, update: Update) -> list[Json]:
        """The entries of `choices` for this update's events, without their index and their logprobs."""
        ...

    def logprobs(self, update: Update) -> Json:
        """The lists that belong to the update's last delta. Called in order, if the request asks for them."""
        ...

    def join(self, deltas: list[Json]) -> Json: ...


def whole_choice(writer: Writer) -> Json:
    return writer.join([delta for update in writer.choice.updates for delta in writer.deltas(update)])


def _is_scored(writer: Writer) -> bool:
    return writer.choice.generation.params.logprobs is not None


class _JoinedReply(Reply):
    """Encodes log-probabilities as they come, and the rest a few choices at a time once all have finished."""

    def __init__(self, writers: Sequence[Writer], head: Json, usage: Callable[[], Json]) -> None:
        super().__init__([writer.choice for writer in writers], bytes)
        self._writers, self._head, self._usage = writers, head, usage
        self._logprobs: list[Json] = [{} for _ in writers]
        self._num_written = 0  # choices

    def drain(self) -> bytes:
        if not self._num_written:
            self._read()
            if not all(choice.finish_reason for choice in self.choices):
                return b""
        data, tokens = bytearray(), 0
        while not self.done and len(data) < _DRAIN_BYTES and tokens < _DRAIN_TOKENS:
            tokens += len(self.choices[self._num_written].updates)
            data += b"".join(self._next_choice())
        return bytes(data)

    def _read(self) -> None:
        for writer, joined in zip(self._writers, self._logprobs, strict=True):
            updates = writer.choice.read()
            for lists in map(writer.logprobs, updates) if _is_scored(writer) else ():
                for key, items in lists.items():
                    if items is None:
                        joined[key] = None
                    else:
                        joined.setdefault(key, JsonList()).extend(items)
        check_reply_bytes(sum(items.nbytes for joined in self._logprobs for items in joined.values() if items))

    def _next_choice(self) -> Iterator[bytes | bytearray]:
        index = self._num_written
        logprobs, self._logprobs[index] = self._logprobs[index] or None, {}
        entry = {"index": index, **whole_choice(self._writers[index]), "logprobs": logprobs}
        yield b"," if index else to_json(self._head)[:-1] + b',"choices":['
        yield from encode_with_lists(entry) if logprobs else (to_json(entry),)
        self._num_written += 1
        self.done = self._num_written == len(self._writers)
        if self.done:
            yield b'],"usage":%s}' % to_json(self._usage())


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

    for writer in writers:
        writer.choice.keeps_logprobs = not _is_scored(writer)
    if not request.stream:
        whole = _JoinedReply(writers, head, lambda: usage(sum(each.generation.num_output_tokens for each in choices)))
        return whole.named(reply_id)

    options = request.stream_options or StreamOptions()
    tail = {"usage": None} if options.include_usage else {}
    num_sent = 0
    # What is the same in every chunk is encoded once.
    opening, _, ending = to_json({**head, "choices": None, **tail}).rpartition(b'"choices":null')

    def poll() -> bytes:
        nonlocal num_sent
        data = bytearray()
        for index, writer in enumerate(writers):
            is_scored = _is_scored(writer)
            for update in writer.choice.read() if len(data) < _DRAIN_BYTES else ():
                if not writer.choice.unedited:
                    num_sent += update.token_id is not None
                elif update.finish_reason:  # an edited text comes whole, and perhaps without its tokens
                    num_sent += writer.choice.generation.num_output_tokens
                end = b',"usage":%s}' % to_json(usage(num_sent)) if options.continuous_usage_stats else ending
                deltas = writer.deltas(update)
                for delta in deltas:
                    logprobs = writer.logprobs(update) if is_scored and delta is deltas[-1] else None
                    entry = {"index": index, **delta, "logprobs": logprobs}
                    encoded = b"".join(encode_with_lists(entry)) if logprobs else to_json(entry)
                    data += b'data: %s"choices":[%s]%s\n\n' % (opening, encoded, end)
        return bytes(data)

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
