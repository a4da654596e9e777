"""A checkpoint of any described shape, whose random weights are made as they are read."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import Tensor, TensorType, narrowed
from tsllm.checkpoints.parameters import CONVERTED, Parameter, Precision
from tsllm.checkpoints.quantization import (
    FP8_COLUMNS,
    SCALE_SUFFIX,
    largest_group,
    quantization_config,
    quantized_types,
)
from tsllm.models.blocks import NgramEmbedding
from tsllm.models.description import Description
from tsllm.models.registry import describe

_NOISE = 10_000_019


def random_checkpoint(
    folder: Path,
    config: dict[str, Any],
    quantization: str | None = None,
    spread: float = 0.02,
    description: Description | None = None,
) -> Checkpoint:
    """With a quantization, the weights are as an archive stores them, so that nothing need quantize them."""
    marks = {"quantization_config": quantization_config(quantization), CONVERTED: True} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config | marks))
    generator, places = np.random.default_rng(0), random.Random(0)
    octets = generator.integers(0, 256, _NOISE, np.uint8)
    noise = {"BF16": narrowed(generator.normal(0, spread, _NOISE), "BF16"), "U8": octets, "I8": octets.view(np.int8)}
    noise["F8_E4M3"] = octets & 0x8F | 0x60  # from 32 to 120, of either sign
    noise["F32"] = generator.uniform(0.5, 1.5, _NOISE).astype(np.float32) * np.float32(spread / 70)
    noise["F16"] = noise["F32"].astype(np.float16)

    def tensor(kind: TensorType) -> Tensor:
        values, first, each = noise[kind.dtype], places.randrange(1 << 20), int(np.prod(kind.shape[1:]))

        def read(start: int, stop: int) -> np.ndarray:
            at, count = (first + start * each) % _NOISE, (stop - start) * each
            rows = values[at : at + count].copy() if at + count <= _NOISE else np.resize(np.roll(values, -at), count)
            return rows.reshape(stop - start, *kind.shape[1:])

        return Tensor(kind.dtype, kind.shape, read)

    def tensors(parameter: Parameter) -> dict[str, Tensor]:
        name, shape, layout = parameter.name, parameter.shape, parameter.layout
        if not parameter.floats_only:  # an order of the vocabulary, unless it is for a hash
            order = hashes[parameter] if parameter in hashes else generator.permutation(shape[0])
            return {name: Tensor("I64", shape, lambda start, stop: order[start:stop])}
        if len(shape) < 2 and "bias" not in name:
            return {name: Tensor("F32", shape, lambda start, stop: np.ones(stop - start, np.float32))}
        is_plain = not layout or parameter.precision is Precision.EXACT
        if is_plain or not quantization or (quantization == "fp8" and parameter.precision is Precision.INT8):
            return {name: tensor(TensorType("BF16", shape))}
        assert layout
        rows = layout.count * layout.outputs, layout.inputs
        if quantization == "fp8":
            if layout.inputs % FP8_COLUMNS:
                return {name: tensor(TensorType("BF16", shape))}
            values, scales = TensorType("F8_E4M3", rows), TensorType("F32", (rows[0], rows[1] // FP8_COLUMNS))
        elif parameter.precision is Precision.INT8:
            values, scales = quantized_types(rows, "int8")
        else:
            values, scales = quantized_types(
                rows, quantization, largest_group(rows[1], 8) if quantization == "int8" else 1
            )
        return {name: tensor(values), name + SCALE_SUFFIX: tensor(scales)}

    checkpoint = Checkpoint(folder)
    description, hashes = description or describe(checkpoint.config), {}
    for block in description.parts(NgramEmbedding):
        size = block.table.outputs // block.heads
        hashes[block.multipliers] = generator.integers(1 << 40, size=block.ngram_size)
        hashes |= {block.head_sizes: np.full(block.heads, size), block.head_offsets: size * np.arange(block.heads)}
    ties = description.ties()
    checkpoint.tensors = {name: made for tie in ties for name, made in tensors(tie[0]).items()}
    return checkpoint
