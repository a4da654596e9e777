"""An engine as a stage of a Ray Data pipeline. Nothing here imports Ray."""

import queue
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from tsllm.batch.lines import ID_PREFIX, Line, Result
from tsllm.batch.model_source import ModelSource
from tsllm.batch.runner import BatchRunner
from tsllm.errors import TsllmError, shown


class BatchActor:
    """A class for `Dataset.map_batches`, which loads its model once. It takes the arguments of `tsllm.LLM`.

    The column `request` has lines of OpenAI's batch file, as JSON text. A call adds the column `result`, with each
    row's result line, and keeps the other columns. Calls from several threads join one batch.
    """

    def __init__(
        self, model: str | Path, *, revision: str | None = None, ignore_handler: bool = False, **settings: Any
    ) -> None:
        self._runner = SharedRunner(BatchRunner(ModelSource(str(model), revision, settings, ignore_handler)))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if "request" not in batch:
            raise TsllmError(f"BatchActor needs a column named request, and the columns are {shown(list(batch))}.")
        lines = [Line(ID_PREFIX + uuid.uuid4().hex, None, _encoded(each)) for each in batch["request"]]
        results = [result.data.decode() for result in self._runner.answer(lines)]
        return {**batch, "result": np.array(results, dtype=object)}

    def close(self) -> None:
        """Answer the calls that have begun, and free the model. Under Ray, the end of the actor does that."""
        self._runner.close()


def _encoded(request: object) -> bytes:
    if request is None:  # a missing value, which gets an error line
        return b"null"
    if isinstance(request, str):
        return request.encode(errors="surrogatepass")
    if isinstance(request, bytes):
        return request
    raise TsllmError(f"The request column must hold JSON text, as json.dumps gives it, not {shown(request)}.")


class SharedRunner:
    """Runs a BatchRunner on a thread of its own, so that one call's lines fill the slots that another's leave."""

    def __init__(self, runner: BatchRunner) -> None:
        self._runner = runner
        self._queue: queue.SimpleQueue[Line | None] = queue.SimpleQueue()  # None ends the thread
        self._futures: dict[str, Future[Result]] = {}  # by the line's id
        self._lock = threading.Lock()
        self._end: BaseException | None = None  # why it takes no more lines
        self._thread = threading.Thread(target=self._run, name="tsllm-engine", daemon=True)
        self._thread.start()

    def answer(self, lines: Sequence[Line]) -> list[Result]:
        """The results, in the order of the lines."""
        futures = []
        with self._lock:
            if self._end:
                raise self._end
            for line in lines:
                if line.id not in self._futures:
                    self._futures[line.id] = Future()
                    self._queue.put(line)
                futures.append(self._futures[line.id])
        return [future.result() for future in futures]

    def close(self) -> None:
        with self._lock:
            self._end = self._end or TsllmError("This BatchActor is closed.")
            self._queue.put(None)
        self._thread.join()
        self._runner.close()

    def _lines(self) -> Iterator[Line | None]:
        while True:
            if self._runner.busy and self._queue.empty():
                yield None
            elif line := self._queue.get():
                yield line
            else:
                return

    def _run(self) -> None:
        try:
            for result in self._runner.run(self._lines()):
                with self._lock:
                    self._futures.pop(result.id).set_result(result)
        except BaseException as error:  # a panic in a Rust library is no Exception
            with self._lock:
                self._end = error
                while self._futures:
                    self._futures.popitem()[1].set_exception(error)
