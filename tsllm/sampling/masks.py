"""The masks of a step's constraints, computed in one batch."""

from collections import defaultdict
from collections.abc import Iterable

from tsllm.errors import RequestError
from tsllm.sampling.bias import NO_BIAS, Bias
from tsllm.sampling.sequence import Masker, SampledSequence


def prepare_masks(generations: Iterable[SampledSequence], vocab_size: int) -> None:
    """Call it before making these generations' sample rows, each of which would otherwise compute its own mask."""
    batches: defaultdict[Masker, list[SampledSequence]] = defaultdict(list)
    for generation in generations:
        if generation.constraint and generation.next_mask is None:
            batches[generation.constraint.masker].append(generation)
    for masker, batch in batches.items():
        for generation, mask in zip(batch, masker.masks([each.constraint for each in batch], vocab_size), strict=True):
            generation.next_mask = NO_BIAS if mask is None else mask if isinstance(mask, RequestError) else Bias(mask)


def take_mask(generation: SampledSequence, vocab_size: int) -> Bias:
    """What the constraint allows next. It is given out once, since the constraint then advances."""
    if generation.next_mask is None:
        prepare_masks([generation], vocab_size)
    mask, generation.next_mask = generation.next_mask, None
    if isinstance(mask, RequestError):
        raise mask
    assert mask is not None
    return mask
