"""What a check has to say. The doctor prints findings; a build, a server and a worker stop at the first error."""

import logging
from collections.abc import Callable, Iterable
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


def enforce(findings: Iterable[Finding], warn: Callable[[str], None] = logger.warning) -> None:
    for finding in findings:
        if finding.level == "error":
            raise TsllmError(f"{finding.message} {finding.fix}")
        if finding.level == "warning":
            warn(f"Warning: {finding.message} {finding.fix}")
