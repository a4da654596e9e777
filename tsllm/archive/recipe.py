"""What to build, and where to write it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tsllm.archive import layout
from tsllm.errors import TsllmError
from tsllm.settings import Settings


def default_name(model: str) -> str:
    last = Path(os.path.abspath(model)).name  # noqa: PTH100 - resolve() would follow links to a hash
    last = re.sub(r"(-[0-9]{5}-of-[0-9]{5})?\.(bin|gguf)$", "", last)
    return re.sub(r"[^A-Za-z0-9_-]+", "-", last).strip("-_")[:100] or "llm"


@dataclass(frozen=True)
class Recipe:
    model: str
    name: str
    version: str = "1.0"
    store: Path = Path("model_store")
    zipped: bool = True
    handler: str = "text"
    settings: Settings = field(default_factory=Settings)
    revision: str | None = None
    adapter: str | None = None
    extra_files: tuple[str, ...] = ()
    output: Path | None = None  # in place of a name in the store
    calibration: str | None = None  # of int4: a text file, or "none"; by default tsllm's own text
    keeps_fp8: bool = False  # for a GPU, even if the settings do not name one

    @property
    def target(self) -> Path:
        return self.output or self.store / (f"{self.name}.mar" if self.zipped else self.name)

    def check_target(self, *, force: bool) -> None:
        if self.output and self.zipped != (self.output.suffix == ".mar"):
            raise TsllmError(f"--output must end in .mar for a file, and must not for a folder: {self.output}.")
        check_target(self.target, force=force)


def check_target(target: Path, *, force: bool) -> None:
    """Raises unless an archive may be written there."""
    if not os.path.lexists(target):
        return
    if not force:
        raise TsllmError(f"{target} exists. Pass --force to replace it, or choose another name or --output.")
    if target.is_dir() and not (target / layout.TORCHSERVE_MANIFEST).exists():
        raise TsllmError(f"{target} is a folder but not an archive, so --force leaves it alone.")
