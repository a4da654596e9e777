"""A GGUF file, or the parts of a split one."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.gguf.architecture import find_architecture
from tsllm.checkpoints.formats.gguf.configs import config_of
from tsllm.checkpoints.formats.gguf.dense_modules import take_dense_modules
from tsllm.checkpoints.formats.gguf.ggml_types import read_tensor
from tsllm.checkpoints.formats.gguf.header import read_header
from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.gguf.mmproj import Candidate, choose
from tsllm.checkpoints.formats.gguf.names import renamed
from tsllm.checkpoints.formats.gguf.pooling import write_pooling
from tsllm.checkpoints.formats.gguf.reranker import take_answer_head
from tsllm.checkpoints.formats.gguf.sampling import generation_config
from tsllm.checkpoints.formats.gguf.source import Source
from tsllm.checkpoints.formats.gguf.vocabulary import write_tokenizer
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS
from tsllm.errors import ModelError, shown
from tsllm.utils.scratch import folder_for

logger = logging.getLogger(__name__)

_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf")


class GgufCheckpoint(Checkpoint):
    """Its folder is a temporary one with the small files. The weights are read from where they are."""

    def __init__(self, path: Path, candidates: Sequence[Candidate] = ()) -> None:
        """`candidates` are the mmproj files that may hold its vision tower, the likeliest first."""
        self._path = path
        headers, folder = [read_header(part) for part in _parts(path)], folder_for(self)
        metadata, stored = headers[0][0], [tensor for _, tensors in headers for tensor in tensors]
        self._is_quantized = any(tensor.kind.name not in FLOAT_FORMATS for tensor in stored)
        _check(path, metadata, len(stored))
        try:
            architecture = find_architecture(name := metadata["general.architecture"])
            tensors = {tensor.name: read_tensor(tensor) for tensor in stored}
            keys = MetadataKeys(metadata, f"{name}.")
            has_own_head = "cls.output" in architecture.model_names and "cls.output.weight" in tensors
            answer_head = {} if has_own_head else take_answer_head(metadata, keys, tensors, folder)
            if not (has_own_head or answer_head):
                write_pooling(keys, folder)
                take_dense_modules(keys, tensors, folder)
            config = config_of(architecture, Source(keys, tensors)) | answer_head
            self.tensors = renamed(architecture, tensors, config, keys["block_count"])
            generates = not (has_own_head or answer_head or (folder / "modules.json").exists())
            vision, self.why_no_mmproj = choose(candidates if generates else (), metadata, config)
            ends = write_tokenizer(vision.vocabulary(metadata) if vision else metadata, folder)
            ends = [*config.get("eos_token_id", ()), *ends]  # a model may read the first
            config |= {"eos_token_id": list(dict.fromkeys(ends)), "pad_token_id": None}
            if vision:
                logger.info("The vision tower is that of %s", vision.name)
                self.mmproj, (config, self.tensors) = vision.name, vision.around(config, self.tensors)
                vision.write_processor(folder)
            sampling = generation_config(metadata)
        except ModelError:
            raise
        except KeyError as error:
            raise ModelError(f"{path} has no {error}, which a language model of its architecture needs.") from None
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"{path} has values that do not fit together: {error}") from None
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / "generation_config.json").write_text(json.dumps(sampling))
        super().__init__(folder, has_final_tokenizer=True)

    @property
    def source_path(self) -> Path:
        return self._path

    @property
    def scheme(self) -> str | None:
        return "GGUF" if self._is_quantized else None

    def shard_names(self) -> list[str]:
        return []


def _parts(path: Path) -> list[Path]:
    if not (match := _PART.fullmatch(path.name)) or not int(match[2]):
        return [path]
    return [path.with_name(f"{match[1]}-{number:05}-of-{match[2]}.gguf") for number in range(1, int(match[2]) + 1)]


def _check(path: Path, metadata: dict[str, Any], num_tensors: int) -> None:
    if (expected := metadata.get("split.tensors.count", num_tensors)) != num_tensors:
        raise ModelError(
            f"{path} is part of a model of {expected} tensors, and {num_tensors} were found. "
            "The parts must lie together under their own names, such as NAME-00001-of-00002.gguf."
        )
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ModelError(f"{path} is a GGUF file of the type {shown(kind)}, not a language model.")
    if rotated := [key for key in metadata if ".hadamard." in key]:
        raise ModelError(
            f"{path} has {shown(rotated[0])}: its weights need their inputs rotated, which tsllm cannot do."
        )
