"""A tensor that stands in for a packed matrix, so that a model's own code runs unchanged on our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tsllm.runners.hf.modeling.packed_weights import AnyPackedWeights


@dataclass
class PackedParameter:
    """A parameter that lives in a packed matrix, shared by all of its stand-ins."""

    packed: AnyPackedWeights
    plain: torch.Tensor | None = None  # [count, outputs, inputs], once the model has needed that

    def unpacked(self) -> torch.Tensor:
        if self.plain is None:
            layout = self.packed.layout
            ids = torch.arange(layout.count * layout.outputs, device=self.packed.device)
            self.plain = self.packed.rows(ids).reshape(layout.count, layout.outputs, layout.inputs)
        return self.plain


class StandIn(torch.Tensor):  # type: ignore[misc]
    """Products and lookups go to the packed matrix. Any other use makes a plain copy, which serves from then on.

    So a model that does something unforeseen with a weight, even changing it, is slower and still right.
    """

    parameter: PackedParameter
    matrix: int | None  # None for all of them
    flipped: bool

    @staticmethod
    def __new__(cls: type["StandIn"], parameter: PackedParameter, matrix: int | None, flipped: bool) -> "StandIn":
        packed, layout = parameter.packed, parameter.packed.layout
        shape: tuple[int, ...] = (layout.inputs, layout.outputs) if flipped else (layout.outputs, layout.inputs)
        if matrix is None:
            shape = (layout.count, *shape)
        self: StandIn = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=packed.dtype, device=packed.device)
        self.parameter, self.matrix, self.flipped = parameter, matrix, flipped
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"StandIn({self.parameter.packed.layout})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (shortcut := _SHORTCUTS.get(func)) and (result := shortcut(*args, **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(StandIn, _plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _plain(weight: StandIn) -> torch.Tensor:
    plain = weight.parameter.unpacked()
    plain = plain if weight.matrix is None else plain[weight.matrix]
    return plain.mT if weight.flipped else plain


def _is_matrix(weight: Any, *, flipped: bool) -> bool:
    return (
        type(weight) is StandIn
        and weight.flipped == flipped
        and weight.matrix is not None
        and weight.parameter.plain is None
    )


def _product(x: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
    out = weight.parameter.packed.multiply(x, weight.matrix)
    return out if bias is None else out.add_(bias)


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    return _product(input, weight, bias) if _is_matrix(weight, flipped=False) else None


def _matmul(x: torch.Tensor, weight: Any = None, **options: Any) -> torch.Tensor | None:
    return _product(x, weight, None) if _is_matrix(weight, flipped=True) and not options else None


def _addmm(bias: torch.Tensor, x: Any = None, weight: Any = None, **options: Any) -> torch.Tensor | None:
    return _product(x, weight, bias) if _is_matrix(weight, flipped=True) and not options else None


def _bmm(x: torch.Tensor, weight: Any = None, **options: Any) -> torch.Tensor | None:
    if type(weight) is not StandIn or not weight.flipped or weight.parameter.plain is not None or options:
        return None
    counts = torch.full((len(x),), x.shape[1], device=x.device)
    return weight.parameter.packed.multiply_groups(x.flatten(0, 1), counts).unflatten(0, x.shape[:2])


def _embedding(ids: torch.Tensor, weight: Any, **options: Any) -> torch.Tensor | None:
    usual = _is_matrix(weight, flipped=False) and weight.matrix == 0 and options.get("max_norm") is None
    return weight.parameter.packed.rows(ids) if usual else None


def _index(weight: Any, index: Any) -> torch.Tensor | None:
    if type(weight) is not StandIn:
        return None
    if type(index) is tuple and len(index) == 2 and isinstance(index[1], slice) and index[1] == slice(None):
        index = index[0]
    whole = type(index) is int or (isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype == torch.int64)
    if not whole or int(index) < 0:
        return None
    if weight.matrix is None:
        return StandIn(weight.parameter, int(index), weight.flipped)
    return _embedding(torch.as_tensor(index, device=weight.device), weight)


def _flip(weight: Any) -> StandIn | None:
    return None if weight.matrix is None else StandIn(weight.parameter, weight.matrix, not weight.flipped)


def _convert(weight: Any, *targets: Any, **options: Any) -> StandIn | None:
    """Models often ask for the type or the device that a weight has already."""
    if type(weight) is not StandIn:
        return None
    own = weight.parameter.packed.dtype, weight.parameter.packed.device
    wanted = *targets, *options.values()
    return weight if all(isinstance(each, torch.dtype | torch.device) and each in own for each in wanted) else None


_SHORTCUTS: dict[Any, Callable[..., torch.Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
    torch.Tensor.__getitem__: _index,
    torch.Tensor.T.__get__: _flip,
    torch.Tensor.t: _flip,
    torch.Tensor.to: _convert,
    torch.Tensor.float: lambda weight: _convert(weight, torch.float32),
}
