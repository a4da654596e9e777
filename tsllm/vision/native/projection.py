"""The products on either side of a tower's layers, which change the width: the patch embedding and the projectors."""

import ctypes
from dataclasses import astuple

import numpy as np

from tsllm.models.blocks import Activation, LayerNorm, Matrix, Norm
from tsllm.models.towers.description import Projector
from tsllm.native import structs as native
from tsllm.native.abi import PANEL, check, library, round_up
from tsllm.vision.native.weights import LoadedWeights


def multiply(weights: LoadedWeights, matrix: Matrix, x: np.ndarray, then: Activation | None = None) -> np.ndarray:
    packed, lib = weights.matrices[matrix], library()
    padding = -x.shape[1] % PANEL
    x = np.ascontiguousarray(np.pad(x, ((0, 0), (0, padding))) if padding else x, np.float32)
    out = np.empty((len(x), round_up(matrix.outputs, PANEL)), np.float32)
    check(lib.tsllm_packed_multiply(packed.handle, 0, 1, None, len(x), x.ctypes.data, out.ctypes.data))
    if then:
        function = native.Activation(*astuple(then))
        check(lib.tsllm_activate(packed.runtime.handle, ctypes.addressof(function), out.ctypes.data, out.size))
    return out[:, : matrix.outputs]


def project(weights: LoadedWeights, projector: Projector, states: np.ndarray, patches: int) -> np.ndarray:
    """A row for each run of so many `patches` among the states."""
    x = _normalized(weights, projector.norm, states).reshape(len(states) // patches, patches, -1)
    x = _normalized(weights, projector.merged_norm, x.mean(1) if projector.pools else x.reshape(len(x), -1))
    for matrix in projector.matrices[:-1]:
        x = multiply(weights, matrix, x, then=projector.activation)
    return multiply(weights, projector.matrices[-1], x)


def _normalized(weights: LoadedWeights, norm: Norm | LayerNorm | None, x: np.ndarray) -> np.ndarray:
    if not norm:
        return x
    x = np.asarray(x - x.mean(1, keepdims=True)) if isinstance(norm, LayerNorm) else x.copy()
    x /= np.sqrt(np.square(x).mean(1, keepdims=True) + np.float32(norm.eps))
    x *= weights.vectors[norm.weight]
    if isinstance(norm, LayerNorm):
        x += weights.vectors[norm.bias]
    return x
