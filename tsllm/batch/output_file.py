"""A job's output, which is also its only record of what is done.

Each result's id has a hash of the input, a hash of the model and the request's position. So no second file has to
agree with this one, and a result counts exactly when its line is whole.
"""

import fcntl
import json
import os
import re
import time
from pathlib import Path

from tsllm.batch.lines import ID_PREFIX, Result
from tsllm.errors import TsllmError

_HASH_DIGITS = 12
_SYNC_SECONDS = 1.0
_LINE_START = b'{"id":"'
_ID = re.compile(rf"{ID_PREFIX}([0-9a-f]{{{_HASH_DIGITS}}})([0-9a-f]{{{_HASH_DIGITS}}})_([0-9]{{1,18}})")


class OutputFile:
    """Only ever appended to, but for a last line that a killed run left unfinished. One job at a time may hold it."""

    def __init__(self, path: Path, input_fingerprint: str, model_fingerprint: str, count: int) -> None:
        """Takes over the results of earlier runs of this job, and refuses a file with anything else in it."""
        self.path = path
        self.num_done = self.num_failed = 0
        self._input, self._model = input_fingerprint[:_HASH_DIGITS], model_fingerprint[:_HASH_DIGITS]
        self._id_start = f"{ID_PREFIX}{self._input}{self._model}_"
        self._done = bytearray(count)  # by position
        self._synced = time.monotonic()
        if path.exists() and not path.is_file():
            raise TsllmError(f"The output must be a regular file, from which a job can resume, and {path} is not.")
        self._file = path.open("a+b")
        try:
            self._lock()
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def result_id(self, position: int) -> str:
        return f"{self._id_start}{position}"

    def is_done(self, position: int) -> bool:
        return bool(self._done[position])

    def write(self, result: Result) -> bool:
        """False if the line has a result already, as when Ray has run a task twice."""
        position = int(result.id.removeprefix(self._id_start))
        if self._done[position]:
            return False
        self._file.write(result.data + b"\n")
        self._file.flush()
        self._count(position, result.failed)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()
        return True

    def _count(self, position: int, failed: bool) -> None:
        self._done[position] = True
        self.num_done += 1
        self.num_failed += failed

    def _lock(self) -> None:
        """The kernel lets go of it however the process ends."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TsllmError(f"Another `tsllm batch` is writing {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise TsllmError(
                f"{self.path} cannot be locked ({error.strerror}), so two runs could mix their results in it. "
                "Write the output to a local disk."
            ) from None

    def _resume(self) -> None:
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and self._is_own_start(line, is_first=number == 1):
                self._file.truncate(end)
                break
            self._take(number, line)
            end += len(line)
        self._file.seek(0, os.SEEK_END)

    def _is_own_start(self, line: bytes, *, is_first: bool) -> bool:
        """After a power cut, a file may also end in zeros where its last writes should be."""
        own, text = _LINE_START + self._id_start.encode(), line.rstrip(b"\0")
        return text.startswith(own) or (own.startswith(text) and bool(text or not is_first))

    def _take(self, number: int, line: bytes) -> None:
        try:
            result = json.loads(line)
            match, failed = _ID.fullmatch(result["id"]), result["error"] is not None
        except (ValueError, TypeError, KeyError, RecursionError):
            match, failed = None, False
        if not match and not self.num_done:
            raise self._refusal("has something other than the results of `tsllm batch`")
        if match and match[1] != self._input:
            raise self._refusal("has the results of another input")
        if match and match[2] != self._model:
            raise self._refusal("has the results of another model, or of other settings")
        position = int(match[3]) if match else len(self._done)
        if position >= len(self._done) or self._done[position] or not line.endswith(b"\n"):
            raise TsllmError(
                f"Line {number} of {self.path} is damaged, or repeats an earlier one. Delete that line, and run the "
                "command again."
            )
        self._count(position, failed)

    def _refusal(self, reason: str) -> TsllmError:
        return TsllmError(f"{self.path} {reason}, and is left as it is. Give another --output, or delete it.")
