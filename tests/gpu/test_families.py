"""The native families against the reference, through recorded steps."""

import pytest

from support.families import NATIVE, save_family
from support.gpus import compare, weights_of

# Past the window and across the edges of blocks, in a mixed step and then in one of single tokens.
STEPS = ((27, 4, 1), (1, 1, 1))
# The other families already have every kind of block that these have, and every option of those blocks.
REPEATS = {
    *("gemma3_text", "gemma4_text moe", "gemma4_unified", "gemma4_unified_text", "glm4_moe", "granitemoe", "idefics3"),
    *("llava", "llava_onevision", "ministral", "mistral", "mistral3", "mixtral", "olmo3", "qwen2", "qwen2_5_vl"),
    *("qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_vl_moe", "smolvlm"),
}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.large] * (name in REPEATS)) for name in NATIVE]
)
def test_it_matches_the_reference(family, gpu, tmp_path):
    save_family(tmp_path, family)
    assert compare(gpu, weights_of(tmp_path), STEPS).max() < 1e-3
