"""Makes a Mamba-2 block. Its families name its tensors alike, and its keys in config.json each in their own way."""

import math
from dataclasses import dataclass
from typing import Any

from tsllm.errors import shown
from tsllm.models.blocks import Mamba2
from tsllm.models.builder import Builder

MAMBA = "linear_attention"
# The names in layer_types that transformers gives for those in published files.
NEWER_KINDS = {"mamba": MAMBA, "attention": "full_attention"}
MAX_MAMBA_SIZE = 2048
_LARGEST_FLOAT = 3.4e38


@dataclass(frozen=True)
class MambaKeys:
    """A family's names for these in config.json."""

    heads: str
    groups: str
    state_dim: str
    filter_width: str
    filter_bias: str
    bias: str  # of the projections
    step_limits: str = "time_step_limit"


def mamba2(b: Builder, name: str, keys: MambaKeys, head_dim: int) -> Mamba2:
    c = b.config
    heads, groups, state_dim = (c.size(key, most=MAX_MAMBA_SIZE) for key in (keys.heads, keys.groups, keys.state_dim))
    if heads % groups:
        raise ValueError(f"{heads} Mamba heads do not form {groups} groups")
    channels, bias = heads * head_dim, c.flag(keys.bias)
    filtered = channels + 2 * groups * state_dim
    fused = b.linear(f"{name}.in_proj", channels + filtered + heads, b.hidden, bias=bias)
    gate, xbc, step = fused.split(channels, filtered, heads)
    min_step, max_step = _step_limits(keys.step_limits, c.get(keys.step_limits))
    return Mamba2(
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_dim=state_dim,
        xbc=xbc,
        filter=b.filter(f"{name}.conv1d", filtered, keys.filter_width, bias=c.flag(keys.filter_bias)),
        step=step,
        step_bias=b.vector(f"{name}.dt_bias", heads),
        log_rate=b.vector(f"{name}.A_log", heads),
        skip=b.vector(f"{name}.D", heads),
        gate=gate,
        out_norm=b.norm(f"{name}.norm", channels),
        out=b.linear(f"{name}.out_proj", b.hidden, channels, bias=bias),
        min_step=min_step,
        max_step=max_step,
    )


def _step_limits(key: str, given: Any) -> tuple[float, float]:
    """transformers 5 writes infinity as {"__float__": "Infinity"}, and some publishers as 1e308."""
    if given is None:
        return 0.0, math.inf
    limits = [math.inf if each == {"__float__": "Infinity"} else each for each in given]
    if len(limits) != 2 or not all(isinstance(each, int | float) for each in limits) or not 0 <= limits[0] <= limits[1]:
        raise ValueError(f"{key} is {shown(given)}, not the least and the greatest time step")
    least, most = (math.inf if each > _LARGEST_FLOAT else float(each) for each in limits)
    return least, most
