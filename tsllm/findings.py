"""What a check has to say. The doctor prints findings; a build, a server and a worker stop at the first error."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tsllm.errors import TsllmError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str | None = None  # for all but "ok"

    def about(self, model: str | None) -> "Finding":
        return replace(self, message=f"{model}: {self.message}") if model else self


@contextlib.contextmanager
def about(model: str | None) -> Iterator[None]:
    """Have an error say which of several models it is about. Give None where there is only one."""
    try:
        yield
    except TsllmError as error:
        if model:
            error.args = (f"{model}: {error}",)
        raise


def enforce(findings: Iterable[Finding], warn: Callable[[str], None] = logger.warning) -> None:
    for finding in findings:
        if finding.level == "error":
            raise TsllmError(f"{finding.message} {finding.fix}")
        if finding.level == "warning":
            warn(f"Warning: {finding.message} {finding.fix}")
