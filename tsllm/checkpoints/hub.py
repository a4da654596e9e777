"""Find a model: a folder, or a download from the Hugging Face hub."""

import re
from collections.abc import Callable
from pathlib import Path

from tsllm.checkpoints.folder import SMALL_FILES, WEIGHTS_INDEX, Checkpoint
from tsllm.errors import ModelError, shown

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_checkpoint(model: str | Path, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    """`vet` sees the configuration, and may refuse it, before any weights are downloaded."""
    path = Path(model).expanduser()
    if path.is_dir():
        checkpoint = Checkpoint(path)
        vet(checkpoint)
        return checkpoint
    if path.exists():
        raise ModelError(f"{path} is a file. Give the folder that holds config.json, or a hub id.")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model):
        raise ModelError(f"There is no folder {shown(str(model))}, and that is not a hub id such as owner/name.")
    checkpoint = Checkpoint(_download(model, [*SMALL_FILES, WEIGHTS_INDEX], None))
    vet(checkpoint)
    missing = [name for name in checkpoint.shard_names() if not (checkpoint.folder / name).exists()]
    if missing:
        _download(model, missing, revision_of(checkpoint))
    return checkpoint


def revision_of(checkpoint: Checkpoint) -> str | None:
    """The commit that a downloaded checkpoint came from."""
    return checkpoint.folder.name if checkpoint.folder.parent.name == "snapshots" else None


def _download(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise ModelError(
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"There is no folder {hub_id}, and the hub did not give a model of that name ({reason}). "
            "Check the name and the network; for a private model, run `hf auth login`."
        ) from None
