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
from tsllm.protocols.openai.prompt_report import PromptReport
from tsllm.protocols.openai.schemas import GeneratingRequest, StreamOptions

# A drain stops once it is past one of these, so that a large reply does not hold up the others' frames.
_DRAIN_BYTES = 2 << 20
_DRAIN_TOKENS = 20_000


class Writer(Protocol):
    """Writes one choice."""

    choice: Choice
    report: PromptReport | None  # if the request asks anything about the prompt

    def deltas(self, update: Update) -> list[Json]:
        """The entries of `choices` for this update's events, without their index, logprobs and token ids.

        If the request asks for logprobs or token ids, there is at least one.
        """
        ...

    def logprobs(self, update: Update) -> Json:
        """The lists that belong to the update's last delta. Called in order, if the request asks for them."""
        ...

    def join(self, deltas: list[Json]) -> Json: ...


def whole_choice(writer: Writer) -> Json:
    return writer.join([delta for update in writer.choice.updates for delta in writer.deltas(update)])


def _is_scored(writer: Writer) -> bool:
    return writer.choice.generation.params.logprobs is not None


def _token_ids(updates: Sequence[Update]) -> list[int]:
    return [update.token_id for update in updates if update.token_id is not None]


def _prompt_fields(writer: Writer) -> Json:
    return writer.report.fields if writer.report else {}


class _JoinedReply(Reply):
    """Encodes log-probabilities as they come, and the rest a few choices at a time once all have finished."""

    def __init__(
        self, writers: Sequence[Writer], head: Json, usage: Callable[[], Json], *, chat: bool, token_ids: bool
    ) -> None:
        super().__init__([writer.choice for writer in writers], bytes)
        self._writers, self._head, self._usage = writers, head, usage
        self._chat, self._has_token_ids = chat, token_ids
        # A chat has one prompt, whose fields go beside the choices. A completion's go in each choice.
        self._reports = [writer.report for writer in (writers[:1] if chat else writers) if writer.report]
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
        logprob_bytes = sum(items.nbytes for joined in self._logprobs for items in joined.values() if items)
        check_reply_bytes(logprob_bytes + sum(report.field_bytes for report in self._reports))

    def _next_choice(self) -> Iterator[bytes | bytearray]:
        index = self._num_written
        writer = self._writers[index]
        fields = _prompt_fields(writer)
        logprobs, self._logprobs[index] = self._logprobs[index] or None, {}
        entry = {"index": index, **whole_choice(writer), "logprobs": logprobs}
        if self._has_token_ids:
            entry["token_ids"] = _token_ids(writer.choice.updates)
        if not self._chat:
            entry |= fields
        yield b"," if index else to_json(self._head)[:-1] + b',"choices":['
        yield from encode_with_lists(entry) if logprobs or fields else (to_json(entry),)
        self._num_written += 1
        self.done = self._num_written == len(self._writers)
        if self.done:
            yield b"]"
            yield from _members(fields if self._chat else {})
            yield b',"usage":%s}' % to_json(self._usage())


def _members(fields: Json) -> Iterator[bytes | bytearray]:
    """Further members of an object that is being written, each of which is a JsonList."""
    for key, items in fields.items():
        yield b",%s:" % to_json(key)
        yield from items.encoded()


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

        def final_usage() -> Json:
            return usage(sum(each.generation.num_output_tokens for each in choices))

        return _JoinedReply(writers, head, final_usage, chat=chat, token_ids=request.return_token_ids).named(reply_id)

    options = request.stream_options or StreamOptions()
    tail = {"usage": None} if options.include_usage else {}
    num_sent = 0
    # These go in each choice's first chunk.
    unsent_fields = {index: fields for index, writer in enumerate(writers) if (fields := _prompt_fields(writer))}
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
                    if request.return_token_ids and delta is deltas[-1]:
                        entry["token_ids"] = _token_ids([update])
                    beside = b""
                    if fields := unsent_fields.pop(index, None):
                        if chat:
                            beside = b"".join(_members(fields))
                        else:
                            entry |= fields
                    encoded = b"".join(encode_with_lists(entry)) if logprobs or fields else to_json(entry)
                    data += b'data: %s"choices":[%s]%s%s\n\n' % (opening, encoded, beside, end)
        return bytes(data)

    def closing() -> bytes:
        last = [{**head, "choices": [], "usage": usage(num_sent)}] if options.include_usage else []
        return data_events(last) + END_OF_EVENTS

    return EventReply(choices, poll, errors.OPENAI.event, closing).named(reply_id)
