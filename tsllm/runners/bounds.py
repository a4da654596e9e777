"""The errors that the checks at load allow, on any runner."""

import torch


def rounding_bound(dtype: torch.dtype) -> float:
    """The relative error of a row that a few roundings cannot reach: 2% in bfloat16, and 0.1% in float32."""
    return max(0.001, 2.5 * float(torch.finfo(dtype).eps))


def replay_error(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> float:
    """The error of a graph's worst row, or 0 if that is allowed.

    A graph repeats the same launches, so only a library that adds in another order while it is recorded may differ.
    """
    sizes = expected.float().norm(dim=1).clamp(min=1e-20)
    error = float(((got.float() - expected.float()).norm(dim=1) / sizes).nan_to_num(torch.inf, torch.inf).max())
    return error if error > rounding_bound(dtype) else 0.0
