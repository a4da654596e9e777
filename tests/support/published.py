"""What every published quantized checkpoint must do, whatever its format."""

import numpy as np

from support.models import random_ids, reference_logits
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import all_logits
from tsllm.checkpoints.quantization import dequantize

IDS = random_ids(40)
TEXTS = [random_ids(40, seed) for seed in range(5)]
SMALL = {"max_model_len": 64, "num_threads": 1}


def logits(source, **settings):
    with LLM(source, **SMALL | settings) as llm:
        return all_logits(llm, IDS)


def errors(source, expected, **settings):
    """For each text, at each position."""
    with LLM(source, **SMALL | settings) as llm:
        got = np.stack([all_logits(llm, ids) for ids in TEXTS])
    return (got - expected).std(-1) / expected.std(-1)


def assert_as_close_as_int8(source, model, scratch, **settings):
    """`model` has the dequantized weights. The measure is what our own int8 makes of it.

    With experts, one text is no measure: rounding sends a token to another expert, and that moves all after it. Q8_0
    and our int8, both right, then differ by up to 40% on ten seeds of the tiny Mixtral.
    """
    model.save_pretrained(folder := scratch / "dequantized")
    expected = np.stack([reference_logits(model, ids) for ids in TEXTS])
    got, own = errors(source, expected, **settings), errors(folder, expected, quantization="int8", **settings)
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    for texts in [slice(None)] if has_experts else [slice(None), 0]:
        assert np.median(got[texts]) < 1.25 * np.median(own[texts]) < 0.2, (got[texts], own[texts])


def build(source, scratch):
    return Build(Recipe(str(source), "published", store=scratch / "store", zipped=False))


def stored_floats(weight):
    """The matrix as an archive holds it."""
    return np.concatenate([dequantize(values, scales, None, weight.levels) for _, values, scales in weight.rows(None)])


def bits_per_weight(slot):
    layout, types = slot.layout, slot.weight.types
    size = sum(kind.nbytes for name, kind in types.items() if not name.endswith("_levels"))
    return 8 * size / (layout.count * layout.outputs * layout.inputs)
