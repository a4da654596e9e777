"""A table that is too large for one file is published in runs of rows: NAME.shard_0.weight, NAME.shard_1.weight..."""

import itertools
import math

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, TensorType, check_tensor
from tsllm.checkpoints.parameters import Parameter
from tsllm.checkpoints.quantization import SCALE_SUFFIX, byte_floats
from tsllm.checkpoints.quantized.coded import joined
from tsllm.errors import ModelError


def join_shards(parameter: Parameter, tensors: dict[str, Tensor]) -> None:
    """If the parameter is in shards, put one tensor in their place. No row is read."""
    module, _, ending = parameter.name.rpartition(".")
    numbered = (f"{module}.shard_{number}.{ending}" for number in itertools.count())
    names = list(itertools.takewhile(tensors.__contains__, numbered))
    if parameter.name in tensors or not names:
        return
    if tensors[names[0]].dtype == "F8_E4M3" and (scale := tensors.pop(parameter.name + SCALE_SUFFIX, None)):
        tensors.update({name: _widened(name, tensors[name], scale) for name in names})
    for name in names:
        shard = tensors[name]
        dtype = shard.dtype if shard.dtype in FLOAT_FORMATS else "F32, F16 or BF16"
        check_tensor(name, shard, TensorType(dtype, (shard.num_rows, *parameter.shape[1:])))
    if (rows := sum(tensors[name].num_rows for name in names)) != parameter.shape[0]:
        raise ModelError(
            f"The shards up to {names[-1]} have {rows} rows, but config.json calls for {parameter.shape[0]}."
        )
    tensors[parameter.name] = joined([tensors.pop(name) for name in names])


def _widened(name: str, shard: Tensor, scale: Tensor) -> Tensor:
    """The shards of a table in FP8 have one scale between them."""
    check_tensor(name, shard, TensorType("F8_E4M3", shard.shape))
    if scale.dtype not in FLOAT_FORMATS or math.prod(scale.shape) != 1:
        raise ModelError(f"The scale of {name} is {scale.dtype} {list(scale.shape)}, and not one number.")
    values = byte_floats(shard.dtype) * scale.read_floats().item()
    return Tensor("F32", shard.shape, lambda start, stop: values[shard.read(start, stop)], origin="FP8")
