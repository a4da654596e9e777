"""A model as Hugging Face saves one."""

import functools
from pathlib import Path
from typing import Any

from tsllm.checkpoints.tensors import Tensor, read_header
from tsllm.errors import ModelError, shown
from tsllm.files import read_json

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

# All that is needed besides the weights, and the terms that they come under.
SMALL_FILES = (
    *("config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("LICENSE*", "NOTICE*"),
)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise ModelError(f"{folder} has no config.json, so it is not a Hugging Face model folder.")
        self.folder = folder
        self.config = read_json(folder / "config.json")

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder / "generation_config.json", optional=True)

    def shard_names(self) -> list[str]:
        """The weight files that the index names, present or not."""
        if (self.folder / WEIGHTS).exists() or not (self.folder / WEIGHTS_INDEX).exists():
            return [WEIGHTS]
        weight_map = read_json(self.folder / WEIGHTS_INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ModelError(f"{self.folder / WEIGHTS_INDEX} has no weight_map.")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(f"{WEIGHTS_INDEX} names {shown(name)}, which is not a safetensors file beside it.")
        return sorted(set(weight_map.values()))

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name in self.shard_names():
            if not (self.folder / name).exists():
                raise ModelError(f"{self.folder} has no {name}. Weights must be safetensors, with every shard present.")
            tensors.update(read_header(self.folder / name))
        return tensors

    def small_files(self) -> list[Path]:
        return sorted(path for pattern in SMALL_FILES for path in self.folder.glob(pattern) if path.is_file())
