"""Sizes that several kernels choose alike."""

import triton

_ELEMENTS = 2048  # in a program of a kernel that only passes over rows


def padded(size: int) -> int:
    """The least side of a tile that holds so many."""
    return int(max(16, triton.next_power_of_2(size)))


def rows_at_once(width: int) -> int:
    return max(1, _ELEMENTS // padded(width))
