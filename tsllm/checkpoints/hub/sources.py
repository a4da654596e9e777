"""Find a model or an adapter: on disk, or by a download from the Hugging Face hub."""

import contextlib
import glob
import re
from collections.abc import Callable
from pathlib import Path

from tsllm.checkpoints.folder import CODE_FILES, INDEXES, SMALL_FILES, WEIGHT_FILES, Checkpoint
from tsllm.checkpoints.formats.llama2c import Llama2cCheckpoint
from tsllm.checkpoints.hub.downloads import download, file_names
from tsllm.checkpoints.lora import ADAPTER_WEIGHTS, Adapter
from tsllm.checkpoints.lora_config import ADAPTER_CONFIG
from tsllm.checkpoints.pooling.config import SENTENCE_FILES
from tsllm.errors import ModelError, SettingsError, shown

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_GGUF = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(/(?P<file>\w[\w./-]*\.gguf)|:(?P<kind>[\w-]+))")
_GGUF_ENDING = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$")


def find_checkpoint(
    model: str | Path,
    vet: Callable[[Checkpoint], object] = lambda checkpoint: None,
    *,
    revision: str | None = None,
    code: bool = False,
    download_weights: bool = True,
    mmproj: str | None = None,
) -> Checkpoint:
    """`vet` sees the configuration, and may refuse it, before any weights are downloaded.

    `mmproj` names a GGUF model's vision tower, or is "auto" to look for it. With None, such a model takes only text.
    """
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise SettingsError(f"A revision applies to a hub id, and {path} is on this disk.")
        if path.is_file() and (path.suffix.lower() == ".gguf" or _starts_as_gguf(path)):
            checkpoint = _in_gguf(path, mmproj)
        else:
            _refuse_mmproj(model, mmproj)
            checkpoint = Checkpoint(path) if path.is_dir() else Llama2cCheckpoint(path)
        vet(checkpoint)
        return checkpoint
    if isinstance(model, str) and (match := _HUB_GGUF.fullmatch(model)):
        checkpoint = _download_gguf(match["id"], match["file"], match["kind"], revision, mmproj)
        vet(checkpoint)
        return checkpoint
    hub_id = _hub_id(model)
    _refuse_mmproj(model, mmproj)
    checkpoint = Checkpoint(download(hub_id, [*SMALL_FILES, INDEXES[0], *[CODE_FILES] * code], revision))
    vet(checkpoint)
    if download_weights:
        fetch_weights(hub_id, checkpoint)
    return checkpoint


def _refuse_mmproj(model: str | Path, mmproj: str | None) -> None:
    if mmproj not in (None, "auto"):
        raise SettingsError(f"mmproj is for a model in a GGUF file, and {model} is not one.")


def _in_gguf(path: Path, mmproj: str | None) -> Checkpoint:
    from tsllm.checkpoints.formats.gguf.checkpoint import GgufCheckpoint
    from tsllm.checkpoints.hub import projectors

    return GgufCheckpoint(path, projectors.beside(path, mmproj) if mmproj else ())


def _starts_as_gguf(path: Path) -> bool:
    """A blob of Ollama's, or of the hub's cache, has no suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _download_gguf(
    hub_id: str, file: str | None, kind: str | None, revision: str | None, mmproj: str | None
) -> Checkpoint:
    from tsllm.checkpoints.formats.gguf.checkpoint import GgufCheckpoint
    from tsllm.checkpoints.hub import projectors

    parts = _gguf_parts(hub_id, file, kind, files := sorted(file_names(hub_id, revision)))

    def fetch(name: str) -> Path:  # from the model's own commit, once that is downloaded
        return download(hub_id, [glob.escape(name)], snapshot.name) / name

    candidates = projectors.in_repository(hub_id, parts[0], files, mmproj, fetch) if mmproj else ()
    snapshot = download(hub_id, [glob.escape(name) for name in parts], revision)
    return GgufCheckpoint(snapshot / parts[0], candidates)


def hub_gguf(model: str) -> tuple[str, list[str]] | None:
    """The repository and the files that a name such as owner/name:Q4_K_M stands for. None for any other name."""
    if Path(model).expanduser().exists() or not (match := _HUB_GGUF.fullmatch(model)):
        return None
    return match["id"], _gguf_parts(match["id"], match["file"], match["kind"], sorted(file_names(match["id"], None)))


def _gguf_parts(hub_id: str, file: str | None, kind: str | None, files: list[str]) -> list[str]:
    """The files of the one model that is named, or whose name ends in `kind`."""
    from tsllm.checkpoints.hub import projectors

    models: dict[str, list[str]] = {}  # the files of each, by the first
    for name in files:
        if name.endswith(".gguf") and not projectors.is_projector(name):
            models.setdefault(re.sub(r"-[0-9]{5}(?=-of-[0-9]{5}\.gguf$)", "-00001", name), []).append(name)
    if file:
        whole = [first for first, names in models.items() if file in names]
        found = whole or [first for first in models if _GGUF_ENDING.sub(".gguf", first) == file]
    else:
        ending = re.compile(rf"(.*[-._/])?{kind}", re.IGNORECASE)
        found = [first for first in models if ending.fullmatch(_GGUF_ENDING.sub("", first))]
    if len(found) != 1:
        has = "several GGUF files" if found else "no GGUF file"
        choices = f" Name one of {', '.join(found or models)}, as in {hub_id}/FILE.gguf." if models else ""
        raise ModelError(f"{hub_id} has {has} for {shown(file or kind)}.{choices}")
    return models[found[0]]


def fetch_weights(hub_id: str, checkpoint: Checkpoint) -> None:
    """Many repositories hold the weights in both formats, and only the first that is found is fetched."""
    if not checkpoint.shard_names():  # it came whole
        return

    def fetch(*names: str) -> None:  # with config.json, since the library warns when nothing matches
        download(hub_id, ["config.json", *map(glob.escape, names)], revision_of(checkpoint))

    for name in WEIGHT_FILES:
        if not (checkpoint.folder / checkpoint.weight_file).exists():
            fetch(name)
    if missing := [name for name in checkpoint.shard_names() if not (checkpoint.folder / name).exists()]:
        fetch(*missing)


def find_adapter(adapter: str) -> Adapter:
    path = Path(adapter).expanduser()
    patterns = [ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *SENTENCE_FILES]
    return Adapter(path if path.exists() else download(_hub_id(adapter), patterns, None))


def _hub_id(model: str | Path) -> str:
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise ModelError(f"There is no folder {shown(str(model))}, and that is not a hub id such as owner/name.")
    return model


def revision_of(checkpoint: Checkpoint) -> str | None:
    """The commit that a downloaded checkpoint came from."""
    path = checkpoint.source_path
    folders = [path] if path.is_dir() else path.parents  # a file may lie in a subfolder of its repository
    return next((folder.name for folder in folders if folder.parent.name == "snapshots"), None)
