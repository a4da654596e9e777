"""The pieces that vision towers share."""

import math
from collections.abc import Sequence

from tsllm.checkpoints.parameters import Layout, Parameter, Precision
from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import GELU, GELU_TANH, SILU, Activation, Attention, LayerNorm, Matrix, Mlp, Norm, Vector
from tsllm.models.config import Config
from tsllm.models.rope import Rope

MAX_HEAD_SIZE = 1024  # of a KV cache of integers

_ACTIVATIONS = {"gelu": GELU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH, "silu": SILU}
_ACTIVATIONS |= {"quick_gelu": Activation(linear=1.702)}


def activation(config: Config, key: str) -> Activation:
    name = config.get(key)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise UnsuitedError(f"its {key} is {shown(name)}")
    return _ACTIVATIONS[name]


def vector(name: str, *shape: int) -> Vector:
    return Vector(math.prod(shape), Parameter(name, shape))


def layer_norm(name: str, size: int, eps: float) -> LayerNorm:
    return LayerNorm(vector(f"{name}.weight", size), vector(f"{name}.bias", size), eps)


def rms_norm(name: str, size: int, eps: float) -> Norm:
    return Norm(vector(f"{name}.weight", size), eps)


def linear(name: str, outputs: int, *inputs: int, bias: bool = True, precision: Precision = Precision.INT8) -> Matrix:
    """With several `inputs`, it is a convolution whose stride is its size."""
    weight = Parameter(f"{name}.weight", (outputs, *inputs), Layout(1, outputs, math.prod(inputs)), precision)
    return Matrix(weight, Parameter(f"{name}.bias", (outputs,)) if bias else None)


def exact_linear(name: str, outputs: int, *inputs: int, bias: bool = True) -> Matrix:
    return linear(name, outputs, *inputs, bias=bias, precision=Precision.EXACT)


def head_size(hidden: int, heads: int) -> int:
    if hidden % heads or not 2 <= hidden // heads <= MAX_HEAD_SIZE:
        raise UnsuitedError(f"it has {heads} heads in a width of {hidden}")
    return hidden // heads


def attention(heads: int, qkv: Sequence[Matrix], out: Matrix, rope: Rope | None = None) -> Attention:
    """No keys or values outlive their layer, so all layers share one layer of the KV cache."""
    (query, key, value), size = qkv, head_size(out.outputs, heads)
    return Attention(0, heads, heads, size, query, key, value, out, size**-0.5, rope, looks_ahead=True)


def plain_mlp(first: str, second: str, hidden: int, size: int, function: Activation) -> Mlp:
    return Mlp(linear(first, size, hidden), None, linear(second, hidden, size), function)
