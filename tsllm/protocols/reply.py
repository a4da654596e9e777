"""A reply in the making: generations in, bytes out."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from tsllm.engine.generation import Generation
from tsllm.engine.outputs import Update
from tsllm.errors import RequestError

JSON, TEXT, EVENTS = "application/json", "text/plain; charset=utf-8", "text/event-stream"
_END_OF_EVENTS = b"data: [DONE]\n\n"


def to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode(errors="replace")


def error_object(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Choice:
    """Reads one generation. With `edit`, the text is held until it is whole, and then edited."""

    def __init__(self, generation: Generation, edit: Callable[[str], str] | None = None) -> None:
        self.generation = generation
        self.updates: list[Update] = []
        self._edit = edit

    @property
    def finish_reason(self) -> str | None:
        return self.updates[-1].finish_reason if self.updates else None

    @property
    def text(self) -> str:
        return "".join(update.text for update in self.updates)

    def read(self) -> list[Update]:
        """The updates that are new. Raises the generation's error."""
        new = self.generation.take()
        self.updates += new
        if self.generation.error:
            raise self.generation.error
        if self._edit is None or not new:
            return new
        if self.finish_reason is None:
            return []
        text = self._edit(self.text)
        self.updates = [update._replace(text="") for update in self.updates]
        self.updates[-1] = self.updates[-1]._replace(text=text)
        return self.updates


class Reply:
    """Says nothing until every choice has finished, and then what `render` gives."""

    streams = False

    def __init__(self, choices: Sequence[Choice], render: Callable[[], bytes], content_type: str = JSON) -> None:
        self.choices = choices
        self.content_type = content_type
        self.done = False
        self._render = render

    @classmethod
    def of(cls, value: object) -> "Reply":
        return cls([], lambda: to_json(value))

    @property
    def generations(self) -> list[Generation]:
        return [choice.generation for choice in self.choices]

    def drain(self) -> bytes:
        """The bytes that are ready. Raises RequestError if the request has failed."""
        for choice in self.choices:
            choice.read()
        self.done = all(choice.finish_reason for choice in self.choices)
        return self._render() if self.done else b""


class EventReply(Reply):
    """Server-sent events. `poll` reads the choices and gives the objects that are ready."""

    streams = True

    def __init__(
        self, choices: Sequence[Choice], poll: Callable[[], list[Any]], closing: Callable[[], list[Any]]
    ) -> None:
        super().__init__(choices, lambda: _events(closing()) + _END_OF_EVENTS, EVENTS)
        self._poll = poll

    def drain(self) -> bytes:
        data = _events(self._poll())
        self.done = all(choice.finish_reason for choice in self.choices)
        return data + self._render() if self.done else data


def error_event(error: RequestError) -> bytes:
    return _events([error_object(error)]) + _END_OF_EVENTS


def _events(objects: list[Any]) -> bytes:
    return b"".join(b"data: %s\n\n" % to_json(value) for value in objects)
