"""What a file in projectors/ makes of an mmproj file: the vision-language model around a GGUF file's decoder."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tsllm.checkpoints.formats.gguf.ggml_types import read_tensor
from tsllm.checkpoints.formats.gguf.header import StoredTensor
from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.gguf.source import Json
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, narrowed
from tsllm.errors import ModelError, shown

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class TowerSource:
    keys: MetadataKeys  # those under clip.
    tensors: Tensors  # a projector's function may change them
    text: Json  # the decoder's config.json
    text_keys: MetadataKeys

    def __getitem__(self, key: str) -> Any:
        return self.keys[f"vision.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.keys.get(f"vision.{key}", default)

    @property
    def mlp_size(self) -> int:
        """The key for it is wrong in Qwen2-VL's files."""
        return self.tensors["v.blk.0.ffn_up.weight"].num_rows

    @property
    def normalization(self) -> Json:
        return {key: [round(value, 8) for value in self[key]] for key in ("image_mean", "image_std")}

    def activation(self, gelu: str = "gelu_pytorch_tanh") -> str:
        """A file does not say which GELU it means."""
        return gelu if self.keys.get("use_gelu") else "silu" if self.keys.get("use_silu") else "quick_gelu"

    def renamed(self, names: Mapping[str, str], layer_names: Mapping[str, str], layer_prefix: str) -> Tensors:
        """As in architecture.py, a name with its ending stands for one tensor, and one without for all that have it."""
        result = {}
        for name, tensor in self.tensors.items():
            match = re.fullmatch(r"v\.blk\.([0-9]+)\.(.*)", name)
            prefix, own, table = (layer_prefix.format(match[1]), match[2], layer_names) if match else ("", name, names)
            module, _, ending = own.rpartition(".")
            if (own not in table and module not in table) or (match and int(match[1]) >= self["block_count"]):
                raise ModelError(f"It has a tensor {shown(name)}, for which its vision tower has no place here.")
            result[prefix + (table.get(own) or f"{table[module]}.{ending}")] = tensor
        return result


@dataclass(frozen=True)
class Wrapping:
    """The files and the tensors that transformers has for such a model, besides its decoder's."""

    config: Json  # without text_config
    tensors: Tensors
    outputs: int  # the size of an image token's embedding
    image_processor: Json
    tokens: Mapping[str, str]  # by their names in tokenizer_config.json, with image_token among them
    processor: Json = field(default_factory=dict)
    text_changes: Json = field(default_factory=dict)
    decoder_prefix: str = "model.language_model."


@dataclass(frozen=True)
class Projector:
    architectures: tuple[str, ...]  # of the decoders that it goes with
    read: Callable[[TowerSource], Wrapping]


def tower_tensor(stored: StoredTensor) -> Tensor:
    """In its whole shape. An archive stores a tower unquantized, and float16 is far finer than any of GGUF's blocks."""
    rows, each = read_tensor(stored), math.prod(stored.shape[1:-1])
    if len(stored.shape) == 1 and stored.kind.name in FLOAT_FORMATS:
        return rows
    is_floats = stored.kind.name in FLOAT_FORMATS

    def read(start: int, stop: int) -> Any:
        if len(stored.shape) == 1:
            return narrowed(rows.read()[0, start:stop], "F16")
        part = rows.read(start * each, stop * each).reshape(-1, *stored.shape[1:])
        return part if is_floats else narrowed(part, "F16")

    return Tensor(rows.dtype if is_floats else "F16", stored.shape, read)


def mend_swapped_mlps(s: TowerSource) -> None:
    """Older converters gave a layer's two matrices each other's names. llama.cpp also tells by the shapes."""
    if s.tensors["v.blk.0.ffn_up.weight"].shape[1] != s["embedding_length"]:
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        s.tensors.update(
            {re.sub("ffn_(up|down)", lambda match: other[match[0]], name): each for name, each in s.tensors.items()}
        )
