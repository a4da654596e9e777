"""The files that `--extra-files` adds."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from tsllm.archive import layout
from tsllm.archive.layout import check_entry_name
from tsllm.archive.writer import Entry
from tsllm.archive.zips import MAX_ENTRIES
from tsllm.errors import ModelError, SettingsError, shown
from tsllm.utils.files import files_under

MAX_EXTRA_FILES = MAX_ENTRIES // 2
_RESERVED = {"MAR-INF", "tsllm", layout.MODEL_FOLDER, layout.MANIFEST, layout.MODEL_YAML, layout.REQUIREMENTS_FILE}
_RESERVED |= {layout.ENTRY, layout.USER_HANDLER, "tsllm_rendezvous.py", "tsllm_rendezvous-1.dist-info"}
_RESERVED |= {"tsllm_worker.json", "tsllm_worker.yaml"}  # `tsllm serve` writes these in a worker's folder


def extra_entries(paths: Iterable[str]) -> list[Entry]:
    """A path within the working folder keeps all its parts. Any other keeps its last."""
    sources: dict[str, Path] = {}
    for given in paths:
        for name, source in _files(Path(given).expanduser()):
            if (top := name.partition("/")[0]) in _RESERVED:
                raise SettingsError(f"--extra-files would put {source} at {name}, and {top} is the archive's own.")
            if not sources.setdefault(name, source).samefile(source):
                raise SettingsError(f"--extra-files has two inputs for {name}: {sources[name]} and {source}.")
            if len(sources) > MAX_EXTRA_FILES:
                raise SettingsError(f"--extra-files takes up to {MAX_EXTRA_FILES} files.")
    for name, source in sources.items():
        for parent in map(str, PurePosixPath(name).parents):
            if parent in sources:
                raise SettingsError(f"--extra-files has two inputs for {parent}: {sources[parent]} and {source}.")
    return [Entry.of_file(name, sources[name]) for name in sorted(sources)]


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    if not path.is_file() and not path.is_dir():
        raise SettingsError(f"--extra-files names {shown(str(path))}, which is not a file or a folder.")
    outside = path.is_absolute() or ".." in path.parts
    top = Path(path.resolve().name if path.name == ".." else path.name) if outside else path
    for source in files_under(path) if path.is_dir() else [path]:
        if not source.exists():
            raise SettingsError(f"--extra-files has {source}, a link to nothing. Mend it or remove it.")
        if source.is_file():  # and no socket or pipe, which has no contents
            name = (top / source.relative_to(path)).as_posix()
            try:
                check_entry_name(name.encode().decode())
            except (ModelError, UnicodeError):
                raise SettingsError(f"--extra-files cannot store a file named {shown(name)}. Rename it.") from None
            yield name, source
