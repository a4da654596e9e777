"""What every published quantized checkpoint must do, whatever its format."""

import numpy as np

from support.models import random_ids, reference_logits
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.quantization import dequantize
from tsllm.quality import all_logits

IDS = random_ids(40)
TEXTS = [random_ids(40, seed) for seed in range(5)]
SMALL = {"max_model_len": 64, "num_threads": 1}


def logits(source, **settings):
    with LLM(source, **SMALL | settings) as llm:
        return all_logits(llm, IDS)


def error(source, expected, **settings):
    """The median over several texts, since rounding sends a token to another expert, and that moves all after it."""
    with LLM(source, **SMALL | settings) as llm:
        got = np.concatenate([all_logits(llm, ids) for ids in TEXTS])
    return np.median((got - expected).std(-1) / expected.std(-1))


def assert_as_close_as_int8(source, model, scratch, **settings):
    """`model` has the dequantized weights. The measure is what our own int8 makes of it."""
    model.save_pretrained(folder := scratch / "dequantized")
    expected = np.concatenate([reference_logits(model, ids) for ids in TEXTS])
    got, allowed = error(source, expected, **settings), 1.25 * error(folder, expected, quantization="int8", **settings)
    assert got < allowed < 0.2, (got, allowed)


def build(source, scratch):
    return Build(Recipe(str(source), "published", store=scratch / "store", zipped=False))


def stored_floats(weight):
    """The matrix as an archive holds it."""
    return np.concatenate([dequantize(values, scales, None, weight.levels) for _, values, scales in weight.rows(None)])


def bits_per_weight(slot):
    layout, types = slot.layout, slot.weight.types
    size = sum(kind.nbytes for name, kind in types.items() if not name.endswith("_levels"))
    return 8 * size / (layout.count * layout.outputs * layout.inputs)
