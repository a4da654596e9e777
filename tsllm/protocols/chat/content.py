"""What the Responses and Messages APIs share: a reply is a list of blocks, each opened, added to and closed."""

import contextlib
import itertools
import json
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from pydantic_core import from_json

from tsllm.engine.outputs import Update
from tsllm.errors import RequestError
from tsllm.protocols.chat.turn import Turn
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.reply import EventReply, Reply, named_events, to_json
from tsllm.text.parsers.events import Kind


@dataclass
class ContentItem:
    """One block of a reply: text, thinking, or a tool call. For a call, `pieces` holds its arguments."""

    index: int
    kind: Kind
    name: str = ""
    id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """The arguments as an object, whatever the model wrote. A truncated call gives its completed arguments."""
        with contextlib.suppress(ValueError):
            value = from_json(self.text or "{}", allow_partial=self.is_cut)
            json.dumps(value, allow_nan=False)
            if isinstance(value, dict):
                return value
        return {"unparsed_arguments": self.text}


class ContentWriter(ABC):
    """Encodes a turn's events. An unstreamed reply is `whole()` after the same events have been written."""

    def __init__(self, turn: Turn, id_prefix: str) -> None:
        self.id = f"{id_prefix}_{uuid.uuid4().hex}"
        self.turn = turn
        self.generation = turn.choice.generation
        self.blocks: list[ContentItem] = []
        self._events: list[Json] = []
        self._started = False
        self._call_numbers = itertools.count()

    def reply(self, *, stream: bool) -> Reply:
        choice = self.turn.choice

        def render() -> bytes:
            self._write(choice.updates)
            return to_json(self.whole())

        def poll() -> bytes:
            return named_events(self._write(choice.read()))

        reply = EventReply([choice], poll, self._failure) if stream else Reply([choice], render)
        reply.finish_reason = lambda: self.turn.finish_reason
        return reply.named(self.id)

    def emit(self, event: Json) -> None:
        self._events.append(event)

    @abstractmethod
    def start(self) -> None:
        """Called with the first token, when it is known how much of the prompt was cached."""

    @abstractmethod
    def open(self, block: ContentItem) -> None: ...

    @abstractmethod
    def add(self, block: ContentItem, piece: str) -> None: ...

    @abstractmethod
    def close(self, block: ContentItem) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def fail(self, error: RequestError) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def _write(self, updates: list[Update]) -> list[Json]:
        if updates and not self._started:
            self._started = True
            self.start()
        for update in updates:
            for kind, text in self.turn.events(update):
                self._write_event(kind, text)
        events, self._events = self._events, []
        return events

    def _write_event(self, kind: Kind, text: str) -> None:
        last = self.blocks[-1] if self.blocks else None
        if not last or (kind != "arguments" and (kind == "call" or kind != last.kind)):
            if last:
                last.is_cut = kind == "end" and text == "length"
                self.close(last)
            if kind == "end":
                self.end()
                return
            self.blocks.append(last := ContentItem(len(self.blocks), kind, text if kind == "call" else ""))
            if kind == "call":
                last.id = self.turn.call_id(next(self._call_numbers))
            self.open(last)
        if kind != "call":
            last.pieces.append(text)
            self.add(last, text)

    def _failure(self, error: RequestError) -> bytes:
        self.fail(error)
        return named_events(self._write([]))
