"""A batch job: the lines of an input that its output does not have yet."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from tsllm.batch.input_file import InputFile
from tsllm.batch.lines import Line, Result
from tsllm.batch.model_source import ModelSource
from tsllm.batch.output_file import OutputFile
from tsllm.errors import TsllmError


class Job:
    def __init__(self, source: ModelSource, fingerprint: str, input_file: InputFile, output: OutputFile) -> None:
        self.source = source
        self.model_fingerprint = fingerprint
        self.input = input_file
        self.output = output

    @property
    def num_left(self) -> int:
        return self.input.count - self.output.num_done

    def lines_left(self) -> Iterator[Line]:
        """Those that share a prefix come together."""
        for position in self.input.positions():
            if not self.output.is_done(position):
                yield Line(self.output.result_id(position), *self.input.line(position))

    def record(self, results: Iterable[Result]) -> Iterator[Result]:
        """Write each result, and pass on those that are new."""
        return filter(self.output.write, results)


@contextlib.contextmanager
def open_job(source: ModelSource, input_path: Path, output_path: Path) -> Iterator[Job]:
    """Whatever is wrong with the files is refused here, before a model is loaded."""
    source.check_handler()
    try:
        with contextlib.closing(InputFile(input_path)) as input_file:
            fingerprint = source.fingerprint()
            output = OutputFile(output_path, input_file.fingerprint, fingerprint, input_file.count)
            with contextlib.closing(output):
                yield Job(source, fingerprint, input_file, output)
    except sqlite3.OperationalError as error:
        raise TsllmError(
            f"The temporary copy of {input_path} failed: {error}. Set TMPDIR to a folder with room for it."
        ) from None
