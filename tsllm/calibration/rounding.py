"""Rounds a matrix to int4 so that its products with the calibration inputs change least.

The method is GPTQ's (Frantar et al., 2022): the columns are rounded in turn, and each compensates for the errors of
those before it. With the inputs' second moments factored as R Rᵀ, R upper triangular, a row's error is |missᵀ R|²,
which has one term for each column. Columns go in order of their inputs' size, but stay in their groups, so the format
is unchanged.
"""

import numpy as np
import torch
import torch.nn.functional as F

from tsllm.checkpoints.quantization import BLOCK, largest_group, pack_nibbles
from tsllm.native.abi import check, library
from tsllm.native.runtime import Runtime

_DAMPING = 0.01  # of the typical input's square, added to each
_TOKENS_PER_INPUT = 0.1  # with so many, correlations between inputs count by half
_LARGEST_TOKEN = 3  # times the median size
_MOST_GROUP = 2  # blocks that share a scale; four would save 3% of the bytes, and add a fifth to the divergence


def group_for(inputs: int) -> int:
    return largest_group(inputs, _MOST_GROUP)


class Rounding:
    """The order and the feedback for matrices that take these inputs, [tokens, width]."""

    def __init__(self, inputs: torch.Tensor) -> None:
        tokens, width = inputs.shape
        size = self._size = BLOCK * group_for(width)
        # After the next norm every token counts alike, whereas some models give a few tokens huge activations.
        sizes = inputs.norm(dim=1, keepdim=True)
        inputs = F.pad(inputs / sizes.clamp(min=_LARGEST_TOKEN * float(sizes.median()) + 1e-20), (0, -width % BLOCK))
        squares = inputs.square().sum(0).view(-1, size)
        self._groups = squares.amax(1).argsort(descending=True, stable=True)
        within = squares[self._groups].argsort(dim=1, descending=True, stable=True)
        self._order = (self._groups[:, None] * size + within).flatten()

        inputs = inputs[:, self._order.flip(0)]  # which makes Cholesky's lower factor an upper one
        moments = inputs.T @ inputs
        moments *= tokens / (tokens + _TOKENS_PER_INPUT * width)
        moments.diagonal().copy_(squares.flatten()[self._order.flip(0)] + _DAMPING * squares.mean() + 1e-20)
        factor = torch.linalg.cholesky(moments).flip(0, 1)
        self._costs = factor.diagonal().square()
        self._feedback = factor.div_(factor.diagonal().clone())

    def round(self, matrix: torch.Tensor, runtime: Runtime) -> tuple[np.ndarray, np.ndarray]:
        """The packed indices and the scales of a matrix with a row for each output."""
        outputs, width, size = len(matrix), len(self._order), self._size
        weights = F.pad(matrix, (0, width - matrix.shape[1])).T[self._order].contiguous()
        misses, indices = torch.empty_like(weights), torch.empty(weights.shape, dtype=torch.uint8)
        scales = torch.empty(width // size, outputs, dtype=torch.float16)
        for number, start in enumerate(range(0, width, size)):
            group = slice(start, start + size)
            shifts = self._feedback[:start, group].T @ misses[:start]
            given = weights[group], shifts, self._feedback[group, group].contiguous(), self._costs[group]
            results = indices[group], scales[number], misses[group]
            addresses = [*(each.data_ptr() for each in given), size, outputs, *(each.data_ptr() for each in results)]
            check(library().tsllm_round_block(runtime.handle, *addresses))
        values = pack_nibbles(indices[self._order.argsort()].T.contiguous().numpy())
        return values, scales[self._groups.argsort()].T.contiguous().numpy()
