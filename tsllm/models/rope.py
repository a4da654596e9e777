"""Rotary position frequencies, for each way of scaling them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsllm.errors import UnsuitedError, shown
from tsllm.models.config import Config

# The last three divide the frequencies among an image's axes, on all of which a text token has the same position.
_KNOWN_OPTIONS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", "finetuned"),
    *("original_max_position_embeddings", "max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"),
    *("mrope_section", "mrope_interleaved", "interleaved"),
}
# Published, as in DeepSeek-R1-0528-Qwen3-8B, and never read by transformers.
_KNOWN_OPTIONS |= {"attn_factor", "extrapolation_factor"}


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i of a head together with dimension i + distance, for each i that has a frequency."""

    frequencies: tuple[float, ...]
    distance: int
    scale: float  # multiplies cos and sin
    max_positions: int  # how far these frequencies hold
    switches: bool  # whether longer sequences have other frequencies
    axes: tuple[int, ...] = ()  # for each frequency, which of an image token's time, row and column turns it


def rope_options(config: Config) -> dict[str, Any]:
    """The options of a model's one rope, from wherever config.json has them."""
    candidates = config.get("rope_scaling"), config.get("rope_parameters"), config.defaults.get("rope_parameters")
    given: Mapping[str, Any] = next(filter(None, candidates), {})
    shared = {
        key: config.get(key) for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    }
    return _without_nulls(shared) | {"rope_type": given.get("type") or "default"} | _without_nulls(given)


def layered_rope_options(config: Config, thetas: Mapping[str, float]) -> dict[str, dict[str, Any]]:
    """The options for each type of layer. The older rope_scaling is for the full layers alone."""
    given = config.get("rope_parameters") or {}
    if not given.keys() <= thetas.keys():
        raise UnsuitedError("its rope_parameters are not given by type of layer")
    options = {kind: {"rope_theta": theta} | (given.get(kind) or {}) for kind, theta in thetas.items()}
    options["full_attention"] |= config.get("rope_scaling") or {}
    return options


def _without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def read_rope(options: Mapping[str, Any], head_dim: int, max_positions: int, *, partial: bool = False) -> Rope:
    """`partial` says whether the family can rotate a part of each head."""
    options = _without_nulls(options)
    if any(isinstance(value, dict) for value in options.values()):
        raise UnsuitedError("its RoPE parameters differ by layer")
    if unknown := options.keys() - _KNOWN_OPTIONS:
        raise UnsuitedError(f"its RoPE parameters have {shown(min(unknown))}")

    kind = options.get("rope_type", options.get("type", "default"))
    share = options.get("partial_rotary_factor", 1)
    pairs = int(head_dim * share) // 2
    if kind != "proportional":  # which spaces its frequencies as for the whole head, and keeps the first
        if (share != 1 and not partial) or int(head_dim * share) % 2:
            raise UnsuitedError(f"its partial_rotary_factor is {shown(share)}")
        head_dim = 2 * pairs
    if not 0 < share <= 1 or not pairs:
        raise UnsuitedError(f"its partial_rotary_factor is {shown(share)}")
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
    elif kind == "proportional":
        frequencies = frequencies[:pairs] / options.get("factor", 1)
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
    elif kind not in ("default", "dynamic", "mrope"):
        raise UnsuitedError(f"its RoPE scaling is of type {shown(kind)}")
    if not np.isfinite(frequencies).all():
        raise ValueError("its RoPE frequencies are not finite")
    return Rope(tuple(frequencies.tolist()), head_dim // 2, float(scale), max_positions, kind == "longrope")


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
