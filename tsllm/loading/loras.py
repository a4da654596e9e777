"""The adapters that requests choose among: where they come from, and whether they suit the model."""

import contextlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.hub.sources import find_adapter
from tsllm.checkpoints.lora import Adapter, Changes
from tsllm.checkpoints.lora_config import ADAPTER_CONFIG
from tsllm.checkpoints.parameters import Weights
from tsllm.errors import ModelError, SettingsError, about
from tsllm.loading.lora_changes import changes_of
from tsllm.settings import MAX_LORAS, Settings

LORA_FOLDER = "tsllm_loras"  # within an archive's model folder, with a folder for each

_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/.*")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Words by which the names of copies and of quantized forms differ from the original's.
_OF_A_COPY = re.compile(
    r"meta|hf|unsloth|bnb|gptq|awq|gguf|mlx|qat|quantized|dynamic|\d+bits?|w\d+a\d+|(int|fp|bf|q|g)\d+"
)


@dataclass(frozen=True)
class Lora:
    """An adapter that fits. Its weights are not read yet."""

    name: str
    adapter: Adapter
    changes: Changes


def open_loras(
    checkpoint: Checkpoint, weights: Weights, settings: Settings, source: str = "", *, only_given: bool = False
) -> list[Lora]:
    """An archive's own, and those of the settings, which win. `source` is the model's hub id, if that is known."""
    stored = {path.name: path for path in sorted((checkpoint.folder / LORA_FOLDER).glob("*"))}
    given = settings.lora_modules or {}
    sources = stored | given
    if len(sources) > MAX_LORAS:
        raise SettingsError(f"There are {len(sources)} adapters, and the limit is {MAX_LORAS}.")
    loras = []
    for name, place in (given if only_given else sources).items():
        with naming_lora(name):
            model = source or str(checkpoint.source_path)
            loras.append(open_lora(name, find_adapter(str(place)), weights, model, was_built=name not in given))
    return loras


def open_lora(name: str, adapter: Adapter, weights: Weights, model: str, *, was_built: bool = False) -> Lora:
    """Check an adapter against a model, whose hub id or folder is `model`. A build has made the slow checks already."""
    changes = changes_of(adapter, weights, compares_matrices=not was_built)
    if not was_built:
        _check_base(adapter.config.base_name, model)
    checked = {
        key: replace(each, down=_finite(each.down, name, key), up=_finite(each.up, name, key))
        for key, each in changes.items()
    }
    return Lora(name, adapter, checked)


def _finite(factor: Tensor, name: str, key: str) -> Tensor:
    """The same tensor, which refuses NaN and infinity when it is read."""

    def read(start: int, stop: int) -> np.ndarray:
        rows = factor.read(start, stop)
        if not (rows & 0x7F80 != 0x7F80 if factor.dtype == "BF16" else np.isfinite(rows)).all():
            raise ModelError(f"The weights of {name} for {key} hold NaN or infinity.")
        return rows

    return replace(factor, source=read)


def naming_lora(name: str) -> contextlib.AbstractContextManager[None]:
    return about(f"--lora {name}", ModelError)


def _check_base(trained_on: str, model: str) -> None:
    """A model and its tuned forms have the same shapes, so only their names on the hub tell them apart."""
    theirs, ours = _hub_id(trained_on), _hub_id(model)
    if theirs and ours and _words(theirs) != _words(ours):
        raise ModelError(
            f"The adapter was trained on {theirs}, and this model is {ours}. "
            f"If they have the same weights, remove base_model_name_or_path from its {ADAPTER_CONFIG}."
        )


def _hub_id(source: str) -> str | None:
    if cached := _IN_HUB_CACHE.fullmatch(f"{source}/"):
        return f"{cached[1]}/{cached[2]}"
    return source if _HUB_ID.fullmatch(source) and not Path(source).exists() else None


def _words(hub_id: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", hub_id.partition("/")[2].lower())
    return [word for word in words if not _OF_A_COPY.fullmatch(word)]
