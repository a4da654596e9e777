"""The adapters that requests choose among: where they come from, and whether they suit the model."""

import re
from dataclasses import dataclass
from pathlib import Path

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.hub import find_adapter
from tsllm.checkpoints.lora import ADAPTER_CONFIG, Adapter, Changes
from tsllm.checkpoints.parameters import Weights
from tsllm.errors import ModelError, SettingsError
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


def open_loras(checkpoint: Checkpoint, weights: Weights, settings: Settings, source: str = "") -> list[Lora]:
    """An archive's own, and those of the settings, which win. `source` is the model's hub id, if that is known."""
    stored = {path.name: path for path in sorted((checkpoint.folder / LORA_FOLDER).glob("*"))}
    sources = stored | (settings.lora_modules or {})
    if len(sources) > MAX_LORAS:
        raise SettingsError(f"There are {len(sources)} adapters, and the limit is {MAX_LORAS}.")
    if sources and settings.tensor_parallel_size > 1:
        raise SettingsError("--lora does not work with tensor_parallel_size. Merge one adapter in with --adapter.")
    single = (slot for slot in weights.slots if slot.layout and len(slot.shape) == 2)
    matrices = {name: (s.layout.outputs, s.layout.inputs) for s in single for name in s.names if s.layout}
    loras = []
    for name, place in sources.items():
        try:
            adapter = find_adapter(str(place))
            changes = adapter.changes_to(matrices, weights.adapted_name)
            if name in (settings.lora_modules or {}):
                _check_base(adapter.base_name, source or str(checkpoint.source_path))
        except ModelError as error:
            raise ModelError(f"--lora {name}: {error}") from None
        loras.append(Lora(name, adapter, changes))
    return loras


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
