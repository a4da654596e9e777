"""A GGUF file, or the parts of a split one."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.gguf.blocks import read_tensor
from tsllm.checkpoints.gguf.configs import Source, config_of
from tsllm.checkpoints.gguf.names import renamed
from tsllm.checkpoints.gguf.vocabulary import write_tokenizer
from tsllm.checkpoints.tensors import FLOAT_FORMATS
from tsllm.errors import ModelError
from tsllm.scratch import folder_for

_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf")


class GgufCheckpoint(Checkpoint):
    """Its folder is a temporary one with the small files. The weights are read from where they are."""

    def __init__(self, path: Path) -> None:
        readers, folder = {part: _open(part) for part in _parts(path)}, folder_for(self)
        stored = [(part, tensor) for part, reader in readers.items() for tensor in reader.tensors]
        self._is_quantized = any(tensor.tensor_type.name not in FLOAT_FORMATS for _, tensor in stored)
        try:
            metadata = {key: field.contents() for key, field in next(iter(readers.values())).fields.items()}
            architecture = metadata["general.architecture"]
            tensors = {tensor.name: read_tensor(part, tensor) for part, tensor in stored}
            keys = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
            config = config_of(architecture, Source(keys, tensors))
            self.tensors = renamed(tensors, config)
            config |= {"eos_token_id": write_tokenizer(metadata, folder), "pad_token_id": None}
        except ModelError:
            raise
        except KeyError as error:
            raise ModelError(f"{path} has no {error}, which a language model of its architecture needs.") from None
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"{path} has values that do not fit together: {error}") from None
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / "generation_config.json").write_text(json.dumps(_sampling(metadata)))
        super().__init__(folder, has_final_tokenizer=True)

    @property
    def scheme(self) -> str | None:
        return "GGUF" if self._is_quantized else None

    def shard_names(self) -> list[str]:
        return []


def _parts(path: Path) -> list[Path]:
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{match[1]}-{number:05}-of-{match[2]}.gguf") for number in range(1, int(match[2]) + 1)]


def _open(path: Path) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ModelError(f"{path} is not a whole GGUF file of the types that gguf knows: {error}.") from None
    if reader.byte_order != "I":
        raise ModelError(f"{path} is for a processor of the other byte order.")
    return reader


def _sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    names = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    names["penalty_repeat"] = "repetition_penalty"
    given = {name: metadata.get(f"general.sampling.{key}") for key, name in names.items()}
    return {name: round(value, 6) for name, value in given.items() if value is not None}
