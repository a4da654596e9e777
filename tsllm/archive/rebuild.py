"""Decides whether `tsllm serve MODEL` may reuse or replace the archive that is in the store already."""

import hashlib
import os
from pathlib import Path

from tsllm.archive import layout
from tsllm.archive.manifest import Manifest
from tsllm.archive.reader import Archive
from tsllm.archive.recipe import Recipe
from tsllm.archive.writer import Hashes
from tsllm.errors import TsllmError


class Rebuild:
    """Compares the manifest that a build would write with the one at its target."""

    def __init__(self, recipe: Recipe, wanted: Manifest) -> None:
        self._recipe, self._wanted, self._found = recipe, wanted, _manifest_at(recipe.target)
        self._expected_files: Hashes | None = None
        self.origin = _origin(recipe)

    @property
    def has_same_options(self) -> bool:
        return bool(self._found and self._found.recipe == self._wanted.recipe)

    @property
    def has_same_model(self) -> bool:
        """The engine does not count, since `tsllm serve` runs the installed one.

        The format does, since an older build converted the weights in another way. A local folder may have changed
        in any way.
        """
        found, wanted = self._found, self._wanted
        if not found or not self.has_same_options or self.origin:
            return False
        is_same_format = (found.built_in_format or found.format_version) == layout.FORMAT_VERSION
        return is_same_format and (found.revision, found.draft_revision) == (wanted.revision, wanted.draft_revision)

    def check_replaceable(self) -> None:
        """Only an earlier build of the same source, with the same options, is replaced without --force.

        Two folders may have one name, so `tsllm serve` records a hash of the path as `origin`. `tsllm build` does not,
        since its bytes must not depend on the path. Without that record, `check_files` decides.
        """
        if not self._found or not self.has_same_options:
            self._recipe.check_target(force=False)
        elif self._found.origin not in (None, self.origin):
            raise self._other_source()
        elif not self._found.origin and (self.origin or not self._found.revision):
            self._expected_files = _model_files(self._found.files)

    def check_files(self, written: Hashes) -> None:
        """Call it once the new archive is written, and before it takes the old one's place."""
        if self._expected_files not in (None, _model_files(written)):
            raise self._other_source()

    def _other_source(self) -> TsllmError:
        return TsllmError(
            f"{self._recipe.target} was built from other files than those of {self._recipe.model}. Pass --force to "
            "replace it, or give another --name."
        )


def _manifest_at(path: Path) -> Manifest | None:
    try:
        archive = Archive(path, reads_model=False)
    except TsllmError:
        return None
    return None if archive.is_stock else archive.manifest


def _model_files(hashes: Hashes) -> Hashes:
    return {name: entry for name, entry in hashes.items() if name.startswith(f"{layout.MODEL_FOLDER}/")}


def _origin(recipe: Recipe) -> str | None:
    """A hash of where the model and its other files are on this disk. None if all come from the hub."""
    sources = recipe.model, recipe.settings.speculative_model, recipe.settings.mmproj
    paths = [Path(each).expanduser() for each in sources if each]
    local = [os.path.abspath(path) for path in paths if path.exists()]  # noqa: PTH100 - a link may move to newer files
    return hashlib.sha256(repr(local).encode()).hexdigest() if local else None
