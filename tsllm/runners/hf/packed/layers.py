"""Joins our attention to transformers, and learns from one forward what each layer asks of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tsllm.errors import UnsuitedError
from tsllm.runners.hf.modeling.decoder import Decoder, failure_as_unsuited

# Steps have no mask function, so transformers builds no masks for them.
PAGED, _PROBING = "tsllm_paged", "tsllm_probing"
PACKABLE_KINDS = frozenset({"full_attention", "sliding_attention"})
_PROBE_TOKENS = 5
_SAMPLED_QUERIES = 12
# What reaches an attention function and has no bearing on its result.
_IDLE_KEYWORDS = frozenset({"position_ids", "cache_position", "logits_to_keep", "use_cache", "return_dict", "dropout"})

MaskFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class AttentionCall:
    """One call of the attention function. Layers are told apart by the order of their calls."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int  # positions that a query sees, itself included; 0 for all
    softcap: float  # 0 for none
    cache: int  # the layer whose keys and values it reads
    writes: bool = True  # that is itself
    has_sinks: bool = False


def _attend(module: Any, *tensors: Any, tsllm_attend: Any = None, **options: Any) -> tuple[torch.Tensor, None]:
    if tsllm_attend is None:
        raise UnsuitedError("it does not pass keywords on to its attention")
    return tsllm_attend(*tensors, **options), None


def _mask(*, q_length: int, kv_length: int, mask_function: MaskFunction, **options: Any) -> torch.Tensor:
    mask = torch.zeros(1, 1, q_length, kv_length, dtype=options.get("dtype"), device=options.get("device"))
    mask.tsllm_function = mask_function  # lost if the model makes another mask of this one
    return mask


AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(_PROBING, _attend)
AttentionMaskInterface.register(_PROBING, _mask)


def learn_layers(decoder: Decoder, max_positions: int) -> list[AttentionCall]:
    """Raises UnsuitedError for anything that our attention would leave out."""
    layers: list[AttentionCall] = []
    seen: list[tuple[torch.Tensor, torch.Tensor]] = []
    windows: dict[MaskFunction, int] = {}
    count = min(_PROBE_TOKENS, max_positions)

    def attend(query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> torch.Tensor:
        scale, softcap = options.pop("scaling", None), options.pop("softcap", None)
        for name, option in options.items():
            # The mask, and not the sliding_window keyword, is what the eager forward goes by.
            known = name in _IDLE_KEYWORDS or name in ("sliding_window", "is_causal", "s_aux")
            if not (known or option is None or option is False):
                raise UnsuitedError(f"its attention takes {name}, which ours does not implement")
        if any(x.ndim != 4 or (x.shape[0], x.shape[2]) != (1, count) for x in (query, key, value)):
            raise UnsuitedError("its attention has other keys or queries than one for each token")
        if (function := getattr(attention_mask, "tsllm_function", None)) is None or attention_mask.any():
            raise UnsuitedError("it builds an attention mask of its own")
        if function not in windows:
            windows[function] = _window(function, max_positions, decoder.device)
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        scale = key.shape[3] ** -0.5 if scale is None else float(scale)
        has_sinks = options.get("s_aux") is not None
        layer = AttentionCall(*sizes, scale, windows[function], float(softcap or 0), len(layers), has_sinks=has_sinks)
        for earlier, (earlier_key, earlier_value) in zip(layers, seen, strict=True):
            if key is earlier_key and value is earlier_value and earlier.heads == layer.heads:
                layer = replace(layer, cache=earlier.cache, writes=False)
        layers.append(layer)
        seen.append((key, value))
        return query.new_zeros(1, count, layer.heads, layer.value_size)

    decoder.use_attention(_PROBING)
    try:
        with failure_as_unsuited(), decoder.running():
            positions = torch.arange(count, device=decoder.device)
            ids = torch.full_like(positions, decoder.vocab_size // 4)
            decoder(ids, positions, use_cache=False, tsllm_attend=attend)
    finally:
        decoder.use_attention("eager")
    if not layers:
        raise UnsuitedError("it does not use transformers' attention interface")
    return layers


def _window(function: MaskFunction, max_positions: int, device: torch.device) -> int:
    """Read from the mask at positions up to the last, since a short forward reaches the edge of no real window."""
    keys, zero = torch.arange(max_positions, device=device), torch.tensor(0, device=device)
    last = max_positions - 1
    window = int(function(zero, zero, keys[last], keys).sum())
    for query in {last * step // _SAMPLED_QUERIES for step in range(_SAMPLED_QUERIES + 1)} | {min(window, last)}:
        if not function(zero, zero, keys[query], keys).equal((keys <= query) & (keys > query - window)):
            raise UnsuitedError("its attention is neither causal nor a sliding window")
    return 0 if window == max_positions else window
