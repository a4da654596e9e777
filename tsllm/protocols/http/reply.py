"""A reply in the making: generations in, bytes out."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Self

from tsllm.engine.generation import Generation
from tsllm.engine.outputs import Update
from tsllm.errors import RequestError
from tsllm.protocols.http.limits import MAX_OUTPUT_TOKENS, OutputAllowance

JSON, TEXT, EVENTS = "application/json", "text/plain; charset=utf-8", "text/event-stream"
END_OF_EVENTS = b"data: [DONE]\n\n"

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def to_json(value: object) -> bytes:
    return _encode(value).encode(errors="replace")


def data_events(objects: list[Any]) -> bytes:
    return b"".join(b"data: %s\n\n" % to_json(value) for value in objects)


def named_events(objects: list[dict[str, Any]]) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (value["type"].encode(), to_json(value)) for value in objects)


class Choice:
    """Reads one generation. With `edit`, the text is held until it is whole, and then edited."""

    keeps_logprobs = True  # in `updates`; they are ten times the size of the rest

    def __init__(self, generation: Generation, edit: Callable[[str], str] | None = None) -> None:
        self.generation = generation
        self.updates: list[Update] = []
        self.unedited: list[Update] = []  # once there has been an edit
        self.is_ready: Callable[[], bool] = lambda: True  # until it is, there is nothing to read
        self.edit = edit

    @property
    def finish_reason(self) -> str | None:
        return self.updates[-1].finish_reason if self.updates else None

    @property
    def text(self) -> str:
        return "".join(update.text for update in self.updates)

    def read(self) -> list[Update]:
        """The updates that are new. Raises the generation's error."""
        new = self.generation.take() if self.is_ready() else []
        self.updates += new if self.keeps_logprobs or self.edit else [each._replace(logprob=None) for each in new]
        if self.generation.error:
            raise self.generation.error
        if self.edit is None or not new:
            return new
        if self.finish_reason is None:
            return []
        text, self.unedited = self.edit(self.text), self.updates
        # The tokens and their log-probabilities would spell out what an edit has removed.
        is_same = text.strip() == self.text.strip()
        self.updates = [
            update._replace(text="") if is_same else Update(None, "", None, update.finish_reason)
            for update in self.updates
        ]
        self.updates[-1] = self.updates[-1]._replace(text=text)
        return self.updates


class Reply:
    """Says nothing until every choice has finished, and then what `render` gives."""

    streams = False

    def __init__(self, choices: Sequence[Choice], render: Callable[[], bytes], content_type: str = JSON) -> None:
        self.choices = choices
        self.content_type = content_type
        self.done = False
        self.status = 200
        self.headers: dict[str, str] = {}
        self.is_deferred = False  # its status is not known yet
        # For the log.
        self.id: str | None = None
        self.model: str | None = None  # the model or adapter that serves it
        self.error: RequestError | None = None  # that it has answered with itself
        self.finish_reason: Callable[[], str | None] = lambda: None  # if the engine's is not the whole story
        self._render = render
        self._num_finished = 0  # of the first choices
        # A text that is to be edited is not read until it is whole, so its log-probabilities are held too.
        held = max((choice.generation.params.logprobs or 0 for choice in choices if choice.edit), default=0)
        OutputAllowance(self.generations, MAX_OUTPUT_TOKENS // (1 + held))

    @classmethod
    def of(cls, value: object) -> "Reply":
        return cls([], lambda: to_json(value))

    @property
    def generations(self) -> list[Generation]:
        return [choice.generation for choice in self.choices]

    def named(self, reply_id: str) -> Self:
        self.id = reply_id
        return self

    def drain(self) -> bytes:
        """The bytes that are ready. Raises RequestError if the request has failed."""
        for index in range(self._num_finished, len(self.choices)):
            (choice := self.choices[index]).read()
            if choice.finish_reason:
                self._num_finished += index == self._num_finished
            elif choice.generation.num_cached_tokens is None:  # it has not started, and they start in order
                break
        self.done = self._num_finished == len(self.choices)
        return self._render() if self.done else b""


class EventReply(Reply):
    """Server-sent events. `poll` reads the choices and gives the events that are ready, and `failure` the last ones."""

    streams = True

    def __init__(
        self,
        choices: Sequence[Choice],
        poll: Callable[[], bytes],
        failure: Callable[[RequestError], bytes],
        closing: Callable[[], bytes] = bytes,
    ) -> None:
        super().__init__(choices, closing, EVENTS)
        self.failure = failure
        self._poll = poll

    def drain(self) -> bytes:
        data = self._poll()
        self.done = all(choice.finish_reason for choice in self.choices)
        return data + self._render() if self.done else data
