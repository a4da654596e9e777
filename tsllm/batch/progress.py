"""A job's progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tsllm.batch.job import Job
from tsllm.batch.lines import Result

_LOG_SECONDS = 10.0
_BAR_SECONDS = 0.25


class Meter:
    """The summary counts from when the meter was made. The time left goes by the rate since the first result."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._started = self._first_result = time.monotonic()
        self._lines = self._prompt_tokens = self._output_tokens = 0

    def follow(self, results: Iterable[Result]) -> None:
        """Show the progress until there are no more results."""
        console, output = Console(stderr=True), self._job.output
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        is_bar, shown = console.is_interactive, self._started
        with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not is_bar) as bar:
            task = bar.add_task(self._counts(), total=self._job.input.count, completed=output.num_done)
            for result in results:
                self._lines += 1
                self._prompt_tokens += result.prompt_tokens
                self._output_tokens += result.output_tokens
                now = time.monotonic()
                if self._lines == 1:  # on Ray, the time until now was spent on loading
                    shown = self._first_result = now
                elif now - shown >= (_BAR_SECONDS if is_bar else _LOG_SECONDS):
                    shown = now
                    if is_bar:
                        bar.update(task, description=self._status(), completed=output.num_done, refresh=True)
                    else:
                        print(self._status(), file=sys.stderr, flush=True)

    def _status(self) -> str:
        rate = (self._lines - 1) / (time.monotonic() - self._first_result)
        return f"{self._counts()}, {rate:,.1f} lines/s, {timedelta(seconds=round(self._job.num_left / rate))} left"

    def summary(self) -> str:
        seconds = time.monotonic() - self._started
        return (
            f"{self._counts()}. This run answered {self._lines:,} in {seconds:,.1f} s: "
            f"{self._lines / seconds:,.1f} lines/s, {self._prompt_tokens / seconds:,.0f} prompt tokens/s, "
            f"{self._output_tokens / seconds:,.0f} output tokens/s."
        )

    def _counts(self) -> str:
        output = self._job.output
        return f"{output.num_done:,} of {self._job.input.count:,} lines, {output.num_failed:,} failed"
