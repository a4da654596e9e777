import lzma
import zipfile

import pytest

from support.models import ROOT


@pytest.fixture(scope="session")
def stored_archives():
    """Never make these files again: they stand for the archives that users have, by format version.

    The second has AWQ and a draft, and the third rotated int8 with an even and an odd number of blocks.
    """
    return {v: lzma.decompress((ROOT / f"tests/fixtures/format-{v}.mar.xz").read_bytes()) for v in (1, 2, 3)}


@pytest.fixture
def old_archive(stored_archives, tmp_path):
    """Writes one of them into tmp_path / "store"."""

    def write(version=3, *, zipped=True):
        (path := tmp_path / "store" / f"v{version}.mar").parent.mkdir(exist_ok=True)
        path.write_bytes(stored_archives[version])
        if zipped:
            return path
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path.with_suffix(""))
        path.unlink()
        return path.with_suffix("")

    return write


@pytest.fixture(scope="session")
def recorded_ids():
    """Each stored archive's greedy reply to the message "ab ab", from the release that built it."""
    return {1: [0, 199, 0, 26, 0, 180], 2: [166, 131, 166, 116, 193, 29], 3: [4, 90, 4, 132, 7, 14]}
