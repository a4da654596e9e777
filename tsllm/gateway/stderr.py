"""Standard error, written from a thread of its own: a reader that has stalled or gone must not stop the server."""

import contextlib
import os
import queue
import threading

_MOST_LINES = 10_000  # that may wait; later ones are dropped, and counted
_LAST_LINES_SECONDS = 1.0


class LineWriter:
    def __init__(self, descriptor: int = 2) -> None:
        self._descriptor = descriptor
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(_MOST_LINES)
        self._num_dropped = 0
        threading.Thread(target=self._run, name="tsllm-log", daemon=True).start()

    def write(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._num_dropped += 1

    def take_dropped(self) -> int:
        """How many lines were dropped since the last call that had room to say so."""
        count = 0 if self._lines.qsize() > _MOST_LINES // 2 else self._num_dropped
        self._num_dropped -= count
        return count

    def flush(self) -> None:
        """Wait a moment at most for what has been written."""
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(_LAST_LINES_SECONDS)

    def _run(self) -> None:
        while True:
            item = self._lines.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            data = f"{item}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
