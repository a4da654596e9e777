"""A model as Hugging Face saves one."""

import functools
from pathlib import Path
from typing import Any

from tsllm.checkpoints.formats import mlx_layout
from tsllm.checkpoints.formats.safetensors import Tensor, read_header, saved_format
from tsllm.checkpoints.quantized.scheme_options import MODELOPT_FILE, scheme_options
from tsllm.checkpoints.quantized.schemes import decoded, published_scheme
from tsllm.errors import OTHER_MODELS, ModelError, shown
from tsllm.utils.files import read_json

MAX_SIZE = 1 << 24  # of any dimension
MAX_LAYERS = 1024
WEIGHTS = "model.safetensors"
_PICKLED = "pytorch_model.bin"
INDEXES = (f"{WEIGHTS}.index.json", f"{_PICKLED}.index.json")
WEIGHT_FILES = (WEIGHTS, INDEXES[0], _PICKLED, INDEXES[1])  # in order of preference
CODE_FILES = "*.py"
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("tekken.json", "tiktoken.model", "vocab.json", "vocab.txt"),
)

# All that is needed besides the weights, and the terms that they come under.
SMALL_FILES = (
    *("config.json", "generation_config.json", MODELOPT_FILE),
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *(f"[0-9]_*/{name}" for name in ("config.json", WEIGHTS, _PICKLED)),  # the modules that modules.json lists
    *("LICENSE*", "NOTICE*"),
)


class Checkpoint:
    """With `has_final_tokenizer`, its tokenizer.json is read as it is, and not as transformers would make it anew."""

    mmproj: str | None = None  # the name of the file that a GGUF model's vision tower comes from
    why_no_mmproj = ""  # if one was found and not taken

    def __init__(self, folder: Path, *, has_final_tokenizer: bool = False) -> None:
        if not (folder / "config.json").is_file():
            raise ModelError(
                f"{folder} has no config.json, so it is not a Hugging Face model folder. For GGUF, name the file. "
                + OTHER_MODELS
            )
        self.folder, self.has_final_tokenizer = folder, has_final_tokenizer
        self.config = read_json(folder / "config.json")
        if not scheme_options(self.config) and (folder / MODELOPT_FILE).is_file():
            self.config["quantization_config"] = read_json(folder / MODELOPT_FILE) | {"quant_method": "modelopt"}

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder / "generation_config.json", optional=True)

    @property
    def source_path(self) -> Path:
        """The folder or the file that it was read from."""
        return self.folder

    @property
    def scheme(self) -> str | None:
        """The name of the other program's quantization that the weights have, if any. Raises for an unknown one."""
        return published_scheme(self.config)

    @property
    def is_safetensors(self) -> bool:
        """Whether an archive can take the weight files as they are."""
        return not self.scheme and self.weight_file.startswith(WEIGHTS) and (self.folder / self.weight_file).exists()

    @property
    def weight_file(self) -> str:
        """The one file, or the index of several."""
        return next((name for name in WEIGHT_FILES if (self.folder / name).exists()), WEIGHTS)

    def shard_names(self) -> list[str]:
        """The weight files that the index names, present or not."""
        if (index := self.weight_file) not in INDEXES:
            return [index]
        weight_map, suffix = read_json(self.folder / index).get("weight_map"), Path(index).suffixes[0]
        if not isinstance(weight_map, dict) or not weight_map:
            raise ModelError(f"{self.folder / index} has no weight_map.")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name or not name.endswith(suffix):
                raise ModelError(f"{index} names {shown(name)}, which is not a {suffix} file beside it.")
        return sorted(set(weight_map.values()))

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        for name in (names := self.shard_names()):
            if not (self.folder / name).exists():
                raise ModelError(
                    f"{self.folder} has no {name}. Weights must be safetensors or {_PICKLED}, "
                    "with every shard present. For GGUF, name the file."
                )
        stored = read_tensors(paths := [self.folder / name for name in names])
        tensors = decoded(stored, self.config) if self.scheme else stored
        is_mlx = self.scheme == "mlx" or (paths[0].suffix == ".safetensors" and saved_format(paths[0]) == "mlx")
        return mlx_layout.restored(tensors, self.config) if is_mlx else tensors

    def small_files(self, *, code: bool = False) -> list[Path]:
        patterns = (*SMALL_FILES, CODE_FILES) if code else SMALL_FILES
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file())


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    if paths[0].suffix == ".safetensors":
        return {name: tensor for path in paths for name, tensor in read_header(path).items()}
    from tsllm.checkpoints.formats.pickled import read_pickled  # imports torch

    return read_pickled(paths)
