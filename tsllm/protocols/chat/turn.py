"""An assistant's turn: converts the engine's updates into the reply events that every chat API is written from."""

from collections.abc import Callable

from tsllm.engine.outputs import Update
from tsllm.protocols.http.reply import Choice
from tsllm.text.parsers.call_ids import new_call_id
from tsllm.text.parsers.events import Event, Parser


class Turn:
    """Calls beyond `most_calls` are dropped."""

    def __init__(self, choice: Choice, make_parser: Callable[[], Parser], most_calls: int | None) -> None:
        self.choice = choice
        self.num_reasoning_tokens = 0
        self.finish_reason: str | None = None
        self._make_parser = make_parser
        self._parser = make_parser()
        self._most_calls = most_calls
        self._num_calls = 0
        self._num_unplaced = 0  # tokens that gave no event yet, and may be the marker that opens the thinking

    def events(self, update: Update) -> list[Event]:
        """Parse the next update into events. The last update's events finish with an "end" event."""
        events = [event for event in self._read(self._parser, update) if self._admits(event)]
        if update.finish_reason is None:
            return events
        if self.choice.unedited:  # the edited text has no tokens to count
            self.num_reasoning_tokens = self._num_unplaced = 0
            parser = self._make_parser()
            for original in self.choice.unedited[:-1]:
                self._read(parser, original)
            self.num_reasoning_tokens += parser.is_thinking
        has_calls = self._num_calls and self._most_calls != 0 and update.finish_reason == "stop"
        self.finish_reason = "tool_calls" if has_calls else update.finish_reason
        return [*events, Event("end", self.finish_reason)]

    def call_id(self, index: int) -> str:
        """A new id for the client, for a call whose event has been given."""
        return new_call_id(self._parser.call_ids[index])

    def _read(self, parser: Parser, update: Update) -> list[Event]:
        was_thinking = parser.is_thinking
        events = parser.push(update.text)
        self._num_unplaced += update.token_id is not None
        if was_thinking or parser.is_thinking:
            self.num_reasoning_tokens += self._num_unplaced
        if was_thinking or parser.is_thinking or events:
            self._num_unplaced = 0
        if update.finish_reason:
            is_cut = update.finish_reason != "stop" or self.choice.generation.stop_string is not None
            events += parser.finish(cut=is_cut)
        return events

    def _admits(self, event: Event) -> bool:
        self._num_calls += event.kind == "call"
        is_of_call = event.kind in ("call", "arguments")
        return not is_of_call or self._most_calls is None or self._num_calls <= self._most_calls
