"""A table that is too large for one file is published in runs of rows: NAME.shard_0.weight, NAME.shard_1.weight..."""

import itertools

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, TensorType, check_tensor
from tsllm.checkpoints.parameters import Parameter
from tsllm.checkpoints.quantized.coded import joined
from tsllm.errors import ModelError


def join_shards(parameter: Parameter, tensors: dict[str, Tensor]) -> None:
    """If the parameter is in shards, put one tensor in their place. No row is read."""
    module, _, ending = parameter.name.rpartition(".")
    numbered = (f"{module}.shard_{number}.{ending}" for number in itertools.count())
    names = list(itertools.takewhile(tensors.__contains__, numbered))
    if parameter.name in tensors or not names:
        return
    for name in names:
        shard = tensors[name]
        dtype = shard.dtype if shard.dtype in FLOAT_FORMATS else "F32, F16 or BF16"
        check_tensor(name, shard, TensorType(dtype, (shard.num_rows, *parameter.shape[1:])))
    if (rows := sum(tensors[name].num_rows for name in names)) != parameter.shape[0]:
        raise ModelError(
            f"The shards up to {names[-1]} have {rows} rows, but config.json calls for {parameter.shape[0]}."
        )
    tensors[parameter.name] = joined([tensors.pop(name) for name in names])
