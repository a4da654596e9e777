"""The events of an assistant's reply. Every dialect is parsed into them, and every chat API is written from them."""

from typing import Literal, NamedTuple, Protocol

Kind = Literal["text", "thinking", "call", "arguments", "end"]


class Event(NamedTuple):
    """One step of a reply. `text` is a piece of the answer, of the thinking or of the last call's JSON arguments.

    For "call" it is the function's name. For "end" it is the reason: "stop", "length" or "tool_calls".
    """

    kind: Kind
    text: str


class Parser(Protocol):
    """Turns a model's text into events as it arrives. The result does not depend on how the text is split."""

    is_thinking: bool
    call_ids: list[str]  # for each call so far, the id that the model wrote or the empty string

    def push(self, piece: str) -> list[Event]: ...

    def finish(self, *, cut: bool) -> list[Event]:
        """Return the events that were held back. `cut` says that the model was stopped before it had finished."""
        ...


class EventQueue:
    """Collects events, joining neighbours of one kind."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def add(self, kind: Kind, text: str) -> None:
        if self._events and kind == self._events[-1].kind != "call":
            self._events[-1] = Event(kind, self._events[-1].text + text)
        elif text:
            self._events.append(Event(kind, text))

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


class Trimmer:
    """Drops trailing whitespace from streamed text, by holding whitespace back until more text follows it."""

    def __init__(self, queue: EventQueue, kind: Kind) -> None:
        self.held = ""
        self._queue = queue
        self._kind = kind

    def add(self, text: str) -> None:
        if shown := text.rstrip():
            self._queue.add(self._kind, self.held + shown)
            self.held = text[len(shown) :]
        else:
            self.held += text
