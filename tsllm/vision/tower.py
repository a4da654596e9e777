"""What loading and the image encoder ask of a vision tower, and which tensors are a tower's."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantization import Weight
from tsllm.errors import UnsuitedError

OF_THE_TOWER = re.compile(r"(^|\.)(vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision)\.")

# Holds so many bytes of the host's memory beyond the plan, and says whether they were free.
Reserve = Callable[[int], AbstractContextManager[bool]]


class Tower(ABC):
    """A vision tower with its projector. Making one reads the files' headers. It takes one call at a time.

    Its inputs are those that transformers' processor makes of one image, as tensors or as arrays.
    """

    reserved: Reserve
    weights: list[Weight]  # as they are stored, under the names of transformers' modules
    token_id: int  # which stands for each of an image's embeddings
    padding_id = 0
    merge = 1  # patches on a side of a token

    @property
    @abstractmethod
    def weight_bytes(self) -> int:
        """Once they are loaded on a CPU."""

    @abstractmethod
    def load_on_cpu(self, threads: int, *, may_round: bool) -> None:
        """`may_round` says that the decoder's products are coarser than float32's."""

    def load(self, device: str, dtype: str, threads: int) -> None:
        """Beside a decoder that runs on torch. Only transformers' modules can."""
        raise NotImplementedError

    @abstractmethod
    def limit_threads(self, count: int) -> None:
        """Any thread may call it, also while an image is being encoded."""

    @abstractmethod
    def host_bytes(self, inputs: Mapping[str, Any]) -> int:
        """About the most of the host's memory that `embed` takes."""

    @abstractmethod
    def embed(self, inputs: Mapping[str, Any]) -> np.ndarray:
        """[tokens, parts, hidden]: each token's embedding, then what is added after each of the first layers.

        For a request that is cancelled, it stops within a layer.
        """

    def columns(self, inputs: Mapping[str, Any]) -> int:
        """The width in tokens of an image whose tokens have positions on a grid, or 0."""
        return int(inputs["image_grid_thw"][0, 2]) // self.merge if "image_grid_thw" in inputs else 0


def tower_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    stored = {name: tensor for name, tensor in checkpoint.tensors.items() if OF_THE_TOWER.search(name)}
    if not stored:
        raise UnsuitedError("its weights have no vision tower")
    return stored
