"""What the architectures with Mamba-2 layers have in common."""

import numpy as np

from tsllm.checkpoints.formats.gguf.restoring import Config, Layer, change
from tsllm.checkpoints.formats.safetensors import tensor_of

_NAMES = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_dt.bias": "dt_bias", "ssm_a": "A_log", "ssm_d": "D"}
_NAMES |= {"ssm_norm": "norm", "ssm_out": "out_proj"}


def mamba_names(module: str) -> dict[str, str]:
    return {old: f"{module}.{new}" for old, new in _NAMES.items()}


def restore_mamba(layer: Layer, config: Config) -> None:
    """The converter stores A in place of its logarithm, and gives three vectors a second dimension."""
    change(layer, r"ssm_a", lambda tensor: tensor_of(np.log(-tensor.read_floats().ravel())))
    change(layer, r"ssm_d|ssm_norm\.weight", lambda tensor: tensor_of(tensor.read_floats().ravel()))
