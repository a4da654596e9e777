"""What a build says of a published checkpoint's matrices that did not keep their format."""

from collections import Counter

from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS
from tsllm.checkpoints.parameters import Weights


def conversion_report(weights: Weights) -> str | None:
    """How many matrices were widened to int8, and from what, or None. A fused matrix of experts counts as one."""
    if not weights.scheme:
        return None
    matrices = [slot.weight for slot in weights.slots if slot.layout]
    converted = [weight.tensor for weight in matrices if weight.quantization and not weight.scales]
    widened: Counter[str] = Counter()
    for tensor in converted:
        # Merging an adapter, or stacking by transformers' rules, leaves float32 with no origin.
        if tensor.dtype == "F32" and tensor.origin != FLOAT_FORMATS["F32"]:
            widened[tensor.origin or weights.scheme] += 1
    if not widened:
        return None
    sources = ", ".join(f"{count} from {origin}" for origin, count in widened.most_common())
    note = f"Widened {widened.total()} of the {len(matrices)} matrices to int8: {sources}."
    if plain := len(converted) - widened.total():
        note += f" Rounded {plain} that {'was' if plain == 1 else 'were'} not quantized to int8 as well."
    return note
