"""A checkpoint of any described shape, whose random weights are made as they are read."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.tensors import Tensor, narrowed
from tsllm.models.registry import describe


def random_checkpoint(folder: Path, config: dict[str, Any]) -> Checkpoint:
    (folder / "config.json").write_text(json.dumps(config))
    noise = narrowed(np.random.default_rng(0).normal(0, 0.02, 10_000_019), "BF16")

    def tensor(shape: tuple[int, ...]) -> Tensor:
        values = noise[random.randrange(1 << 20) :] if shape[1:] else narrowed(np.ones(1), "BF16")
        return Tensor("BF16", shape, lambda start, stop: np.resize(values, (stop - start, *shape[1:])))

    checkpoint = Checkpoint(folder)
    checkpoint.tensors = {tie[0].name: tensor(tie[0].shape) for tie in describe(checkpoint.config).ties()}
    return checkpoint
