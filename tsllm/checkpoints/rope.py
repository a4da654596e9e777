"""Rotary position frequencies, for each way of scaling them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsllm.errors import UnsuitedError, shown


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float  # multiplies cos and sin
    max_positions: int  # how far these frequencies hold
    switches: bool  # whether longer sequences have other frequencies


def read_rope(config: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    shared = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    options: dict[str, Any] = {key: config.get(key) for key in shared} | given
    options = {key: value for key, value in options.items() if value is not None}
    if any(isinstance(value, dict) for value in options.values()):
        raise UnsuitedError("its RoPE parameters differ by layer")
    if options.get("partial_rotary_factor", 1) != 1:
        raise UnsuitedError(f"its partial_rotary_factor is {shown(options['partial_rotary_factor'])}")

    kind = options.get("rope_type", options.get("type", "default"))
    base = float(options.get("rope_theta", 10_000))
    trained = int(options.get("original_max_position_embeddings", max_positions))
    factor = float(options.get("factor", max_positions / trained))
    frequencies = base ** -(np.arange(0, head_dim, 2) / head_dim)
    turns = frequencies * trained / (2 * math.pi)  # that each pair makes over the trained length
    scale = 1.0

    # "dynamic" and "longrope" change their frequencies once a sequence outgrows a length, which would
    # make cached keys wrong. They are served up to that length, where they are fixed.
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        frequencies = _slowed(frequencies, factor, (high - turns) / max(high - low, 1e-9))
    elif kind == "yarn":
        frequencies = _slowed(frequencies, factor, _yarn_ramp(options, turns[0], base, head_dim))
        scale = options.get("attention_factor", _yarn_scale(options, factor))
        max_positions = max(max_positions, int(trained * factor))
    elif kind == "longrope":
        frequencies /= np.array(options["short_factor"], float)
        scale = options.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), trained)))
        max_positions = trained
    elif kind not in ("default", "dynamic"):
        raise UnsuitedError(f"its RoPE scaling is of type {shown(kind)}")
    if not np.isfinite(frequencies).all():
        raise ValueError("its RoPE frequencies are not finite")
    return Rope(tuple(frequencies.tolist()), float(scale), max_positions, kind == "longrope")


def _slowed(frequencies: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    """Divided by `factor` where the ramp is 1 or more, unchanged where it is 0 or less, and blended between."""
    share = np.clip(ramp, 0, 1)
    return np.asarray(frequencies * (1 - share + share / factor))


def _yarn_ramp(options: Mapping[str, Any], most_turns: float, base: float, head_dim: int) -> np.ndarray:
    fast, slow = options.get("beta_fast") or 32, options.get("beta_slow") or 1
    low, high = (head_dim / 2 * math.log(most_turns / turns, base) for turns in (fast, slow))
    if options.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return (np.arange(head_dim // 2) - low) / (high - low or 0.001)


def _yarn_scale(options: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if options.get("mscale") and options.get("mscale_all_dim"):
        return float((1 + growth * options["mscale"]) / (1 + growth * options["mscale_all_dim"]))
    return 1 + growth
