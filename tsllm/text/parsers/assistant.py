"""Splits an assistant's text, as it arrives, into thinking, the answer and tool calls."""

import functools
from typing import NamedTuple

import regex

from tsllm.text.parsers.cursor import Cursor, Reading, Sink, any_of
from tsllm.text.parsers.events import Event, EventQueue, Trimmer
from tsllm.text.parsers.prose import Prose
from tsllm.text.parsers.syntax import Calls, Thinking
from tsllm.text.parsers.tool_calls import Admits, CallReader, Schemas

_FENCE_LINE = regex.compile(r"(`{3,8}+|~{3,8}+)[\w -]{0,32}+\n")
_BARE_CALL = '{"name"'
_MAX_TEXT_AFTER_CALL = 400  # in characters; with more after a call, the model has gone on thinking


class CallRules(NamedTuple):
    """How to validate calls for a request with `strict` or `allowed_tools`.

    The grammar constrains a call that begins with one of `constrained_starts`. Any other is buffered, and passed to
    `admits` once it is complete.
    """

    constrained_starts: tuple[str, ...]
    admits: Admits


class AssistantParser:
    """The Parser for every dialect in dialects.py. Whitespace next to thinking or to a call is dropped.

    `is_thinking` says that the prompt has already opened the thinking. With `verbatim`, the answer is not searched for
    markers, because an output format decides its content.

    A model sometimes writes a call only as an example: in its thinking, in code, or inside a sentence. Such a call is
    held back. It "stands" (is reported as a real call) only if the model stops after it, as a model does to wait for a
    result. Otherwise it is reported as text.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        calls: Calls | None = None,
        schemas: Schemas | None = None,
        *,
        is_thinking: bool = False,
        verbatim: bool = False,
        rules: CallRules | None = None,
    ) -> None:
        self.is_thinking = is_thinking
        self.call_ids: list[str] = []
        self._thinking = thinking
        self._cursor = Cursor()
        self._queue = EventQueue()
        self._calls = calls and CallReader(calls, schemas or {}, self._cursor, self._queue, self.call_ids)
        self._verbatim = verbatim
        self._rules = rules
        self._prose = Prose()
        self._example_end = 0  # the position after the last calls that turned out to be examples
        markers = (*(thinking.frame_markers if thinking else ()), *(calls.markers if calls else ()))
        self._markers = None if verbatim else any_of(*markers)
        self._reader = self._read()

    def push(self, piece: str) -> list[Event]:
        self._cursor.push(piece)
        next(self._reader, None)
        return self._queue.take()

    def finish(self, *, cut: bool) -> list[Event]:
        self._cursor.ended, self._cursor.cut = True, cut
        return self.push("")

    def _read(self) -> Reading[None]:
        cursor, trimmer = self._cursor, Trimmer(self._queue, "text")
        sink = _followed(trimmer, self._prose) if self._calls else functools.partial(self._queue.add, "text")
        yield from self._markup(at_start=True)
        if self._calls and not self._verbatim and not self.call_ids:
            yield from self._lone_fence(self._calls)
        while (yield from cursor.until(self._markers, sink)):
            if not (yield from self._markup(at_start=False)):
                self._pass_marker(sink)
            elif cursor.is_at_end:
                return
        self._queue.add("text", trimmer.held)

    def _pass_marker(self, sink: Sink) -> None:
        sink(self._cursor.advance(max(1, self._example_end - self._cursor.position)))

    def _markup(self, *, at_start: bool) -> Reading[bool]:
        """Read thinking, calls and frames for as long as they follow each other. Return whether there were any."""
        cursor, thinking, calls, found = self._cursor, self._thinking, self._calls, False
        may_think = at_start
        start = cursor.keep()
        while True:
            yield from cursor.skip_space()
            if thinking and (may_think or thinking.frames) and (yield from self._thought(thinking)):
                may_think = False
            elif calls and (yield from self._made_calls(calls, at_start=at_start)):
                pass
            elif (calls and (yield from self._is_at_example(calls))) or not (yield from self._frame()):
                break
            found = True
            self._prose.add("\n")
        if not found:
            cursor.rewind(start)
        cursor.release()
        return found

    def _is_at_example(self, calls: CallReader) -> Reading[bool]:
        """Whether an example call starts here. In gpt-oss it would otherwise be read as a frame, which starts alike."""
        is_shown = self._example_end > self._cursor.position or self._prose.is_quoting
        return is_shown and bool((yield from self._cursor.peek(*calls.syntax.markers)))

    def _made_calls(self, calls: CallReader, *, at_start: bool) -> Reading[bool]:
        """Read the calls that start here in the answer. If there is no real one, rewind and return False."""
        cursor, start = self._cursor, self._cursor.keep()
        hold = self._prose.is_quoting or bool(
            self._rules and not (yield from cursor.peek(*self._rules.constrained_starts))
        )
        if not (yield from calls.read(at_start=at_start, hold=hold)):
            return False
        if calls.held is None:
            return True
        is_last = yield from cursor.ahead(self._is_last())
        if not hold:  # No tool has the name. The client can tell the model so, unless it goes on to explain the call.
            stands = is_last or not cursor.since(start)[-1].isspace()
        elif cursor.cut and not self._rules:
            stands = is_last and calls.holds_only_tools and not self._prose.is_code
        else:
            stands = is_last and self._may_stand(calls)
        return self._settle(calls, start, stands=stands)

    def _lone_fence(self, calls: CallReader) -> Reading[None]:
        """Read calls in a fenced block, as some models write them. They are real if the block is the whole answer."""
        cursor, start = self._cursor, self._cursor.keep()
        yield from cursor.skip_space()
        fence = yield from cursor.match(_FENCE_LINE)
        yield from cursor.skip_space()
        stands = False
        if fence and (yield from calls.read(at_start=False, hold=True)):
            yield from cursor.take(fence[1])
            stands = (yield from self._is_last()) and calls.holds_only_tools and self._may_stand(calls)
            calls.settle(stands=stands)
        if not stands:
            cursor.retry(start)
        cursor.release()

    def _may_stand(self, calls: CallReader) -> bool:
        is_admitted = not self._rules or all(self._rules.admits(*call) for call in calls.held or ())
        return calls.is_whole and not self._cursor.cut and is_admitted

    def _settle(self, calls: CallReader, start: int, *, stands: bool) -> bool:
        calls.settle(stands=stands)
        if not stands:
            self._example_end = self._cursor.position if calls.is_whole else calls.head_end
            self._cursor.retry(start)
        return stands

    def _is_last(self) -> Reading[bool]:
        """Skip whitespace and frames, and return whether the text ends there."""
        yield from self._cursor.skip_space()
        while self._thinking and (yield from self._cursor.match(*self._thinking.frame_patterns)):
            yield from self._cursor.skip_space()
        return self._cursor.is_at_end

    def _thought(self, thinking: Thinking) -> Reading[bool]:
        """Read a thinking span. Some models open one that the prompt has already opened, and some close it twice."""
        cursor, calls = self._cursor, None if self._verbatim else self._calls
        if not (yield from cursor.take(thinking.open.strip())) and not self.is_thinking:
            return False
        self.is_thinking = True
        cursor.release()
        yield from cursor.skip_space()
        trimmer, prose = Trimmer(self._queue, "thinking"), Prose()
        sink = _followed(trimmer, prose) if calls else trimmer.add
        openers = (*calls.syntax.markers, *[_BARE_CALL] * calls.syntax.bare, thinking.after) if calls else ()
        markers = (thinking.close, *filter(None, openers))
        while (yield from cursor.until(any_of(*markers), sink)) not in (None, thinking.close):
            if calls and (yield from self._ends_in_calls(calls, thinking, prose, markers)):
                break
            self._pass_marker(sink)
            cursor.release()
        self.is_thinking = False
        while (yield from cursor.take(thinking.close)):
            yield from cursor.skip_space()
        return True

    def _ends_in_calls(
        self, calls: CallReader, thinking: Thinking, prose: Prose, markers: tuple[str, ...]
    ) -> Reading[bool]:
        """Read calls that end the thinking with no answer after them. Otherwise rewind and return False."""
        cursor, start = self._cursor, self._cursor.keep()
        if thinking.after and (yield from cursor.take(thinking.after)):
            yield from cursor.skip_space()
        if not (yield from calls.read(at_start=True, hold=True)):
            cursor.retry(start)
            return False

        def is_last() -> Reading[bool]:
            for _ in range(_MAX_TEXT_AFTER_CALL if calls.holds_only_tools and not prose.is_quoting else 0):
                if (yield from cursor.peek(*markers)) or not cursor.advance(1):
                    break
            return cursor.is_at_end

        def is_last_but_for_closing() -> Reading[bool]:
            yield from cursor.take(thinking.close)
            return (yield from self._is_last())

        stands = (yield from cursor.ahead(is_last_but_for_closing())) or (yield from cursor.ahead(is_last()))
        if thinking.close in cursor.since(start):  # the thinking ends there, whatever else has begun
            calls.is_whole, calls.head_end = False, start
        return self._settle(calls, start, stands=stands and self._may_stand(calls))

    def _frame(self) -> Reading[bool]:
        cursor, thinking = self._cursor, self._thinking
        if not (thinking and (yield from cursor.peek(*thinking.frame_markers))):
            return False
        if (yield from cursor.match(*thinking.frame_patterns)):
            return True
        return cursor.is_cut_short and bool(cursor.advance())


def _followed(trimmer: Trimmer, prose: Prose) -> Sink:
    def sink(text: str) -> None:
        prose.add(text)
        trimmer.add(text)

    return sink
