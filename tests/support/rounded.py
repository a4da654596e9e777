"""transformers' model with the weights that a quantized archive holds, as an exact reference for it."""

import copy

import torch
from safetensors.numpy import load_file

from tsllm.checkpoints.quantization import INT4_LEVELS, dequantize


def with_archived_weights(model, archive):
    """`archive` is a folder. A fused matrix of experts has a row for each output, as in the archive."""
    stored, rounded = load_file(archive / "model" / "model.safetensors"), copy.deepcopy(model)
    for name in (name.removesuffix("_scale") for name in stored if name.endswith("_scale")):
        if name in stored:
            parameter = rounded.get_parameter(name)
            levels = stored.get(f"{name}_levels", INT4_LEVELS)
            plain = dequantize(stored[name], stored[f"{name}_scale"], parameter.shape[-1], levels)
            parameter.data = torch.tensor(plain).view(parameter.shape)
    return rounded
