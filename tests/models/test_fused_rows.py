"""Qwen3-Next gathers a matrix from pieces of a fused one, and LFM3 has a gate for each head. Adapters change both."""

import numpy as np
import pytest

from support.families import assert_serves_as, in_ci_unless, save_family
from support.loras import save_lora
from support.models import random_ids, reference_logits
from tsllm import LLM, SamplingParams
from tsllm.models.blocks import Rows
from tsllm.models.weights import place_rows, select_rows

FAMILIES = ("qwen3_next", "lfm3", "gemma2", "lfm2_moe", "minimax_m2", "qwen2_moe")
MODULES = r".*\.(in_proj\w*|[qvog]_proj|out_proj)"


@pytest.mark.parametrize("chunk", [1, 4, 7, 21])
def test_pieces_land_in_the_same_places_whatever_the_chunks(chunk):
    rows, whole = Rows(1, 5, 7, (2, 3)), np.arange(21)
    expected = [1, 2, 8, 9, 15, 16, 3, 4, 5, 10, 11, 12, 17, 18, 19]
    assert select_rows(rows, 0, whole)[1].tolist() == expected
    placed = np.full(15, -1)
    for start in range(0, 21, chunk):
        for first, own in place_rows(rows, 21, start, whole[start : start + chunk]):
            placed[first : first + len(own)] = own
    assert placed.tolist() == expected


@pytest.mark.parametrize("family", in_ci_unless(FAMILIES[2:], FAMILIES))
def test_an_adapter_gives_the_logits_of_peft(family, tmp_path):
    model, ids = save_family(tmp_path / "base", family), random_ids(40)
    tuned = save_lora(tmp_path / "lora", model, target_modules=MODULES)
    expected = np.asarray(reference_logits(tuned, ids), np.float64)
    expected = (expected - np.log(np.exp(expected).sum(-1, keepdims=True)))[np.arange(39), ids[1:]]
    for runner in ("native", "reference"):
        with LLM(tmp_path / "base", runner=runner, lora_modules={"tuned": tmp_path / "lora"}) as llm:
            (output,) = llm.generate(ids, SamplingParams(max_tokens=1, prompt_logprobs=0), lora="tuned")
            np.testing.assert_allclose([each.logprob for each in output.prompt_logprobs], expected, atol=2e-4)
            assert_serves_as(llm, model)
