"""Splits an assistant's text, as it arrives, into thinking, the answer and tool calls."""

import functools

from tsllm.text.cursor import Cursor, Reading, any_of
from tsllm.text.events import Event, EventQueue, Trimmer
from tsllm.text.syntax import Calls, Thinking
from tsllm.text.tool_calls import CallReader, Schemas


class AssistantParser:
    """The Parser for every dialect in dialects.py. Blank space next to thinking or to a call is dropped.

    `is_thinking` says that the prompt has opened the thinking. With `verbatim`, nothing is looked for once the
    answer has begun, since a format decides what it holds.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        calls: Calls | None = None,
        schemas: Schemas | None = None,
        *,
        is_thinking: bool = False,
        verbatim: bool = False,
    ) -> None:
        self.is_thinking = is_thinking
        self._thinking = thinking
        self._cursor = Cursor()
        self._queue = EventQueue()
        self._calls = calls and CallReader(calls, schemas or {}, self._cursor, self._queue)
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
        sink = trimmer.add if self._calls else functools.partial(self._queue.add, "text")
        yield from self._markup(at_start=True)
        while (yield from cursor.until(self._markers, sink)):
            if not (yield from self._markup(at_start=False)):
                sink(cursor.advance(1))
            elif cursor.is_at_end:
                return
        self._queue.add("text", trimmer.held)

    def _markup(self, *, at_start: bool) -> Reading[bool]:
        """Read thinking, calls and frames for as long as they follow each other. Return whether there were any."""
        cursor, thinking, found = self._cursor, self._thinking, False
        may_think = at_start
        start = cursor.keep()
        while True:
            yield from cursor.skip_space()
            if thinking and (may_think or thinking.frames) and (yield from self._thought(thinking)):
                may_think = False
            elif not ((self._calls and (yield from self._calls.read(at_start=at_start))) or (yield from self._frame())):
                break
            found = True
        if not found:
            cursor.rewind(start)
        cursor.release()
        return found

    def _thought(self, thinking: Thinking) -> Reading[bool]:
        """Some models open their thinking though the prompt has done so, and some close it twice."""
        cursor = self._cursor
        if not (yield from cursor.take(thinking.open.strip())) and not self.is_thinking:
            return False
        self.is_thinking = True
        cursor.release()
        yield from cursor.skip_space()
        yield from cursor.until(any_of(thinking.close), Trimmer(self._queue, "thinking").add)
        self.is_thinking = False
        while (yield from cursor.take(thinking.close)):
            yield from cursor.skip_space()
        return True

    def _frame(self) -> Reading[bool]:
        cursor, thinking = self._cursor, self._thinking
        if not (thinking and (yield from cursor.peek(*thinking.frame_markers))):
            return False
        if (yield from cursor.match(*thinking.frame_patterns)):
            return True
        return cursor.is_cut_short and bool(cursor.advance())
