"""The memory plan against what the native core takes."""

from dataclasses import replace

import numpy as np
import pytest

from support.families import save_family
from support.models import random_ids, reference_logits
from tsllm import LLM, SamplingParams
from tsllm.bench.quality import all_logits
from tsllm.checkpoints.folder import Checkpoint
from tsllm.models.weights import DescribedWeights
from tsllm.runners.cpu.footprint import StepSize, scratch_bytes
from tsllm.utils.sizes import MIB

WIDE = {"hidden_size": 256, "max_position_embeddings": 4096}


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "deepseek_v3",
        "gemma4_text",
        "gemma4_text moe",
        "glm4_moe",
        "lfm2",
        "nemotron_h moe",
        "qwen3_5_moe_text",
        "qwen4_exp_text",
    ],
)
def test_no_step_takes_more_scratch_memory_than_was_planned(family, quantization, tmp_path):
    routed = {"moe_intermediate_size": 900} if "moe" in family else {}
    routed |= {"first_k_dense_replace": 0} if family == "glm4_moe" else {}
    save_family(tmp_path, family, **WIDE, **routed, intermediate_size=700)
    description = DescribedWeights(Checkpoint(tmp_path), None).description
    with LLM(tmp_path, quantization=quantization, max_num_batched_tokens=900, num_threads=3) as llm:
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        llm.generate(random_ids(2000), params)
        llm.generate([random_ids(14, seed) for seed in range(64)], params)
        taken = llm.model.engine.runner.runtime.scratch_bytes
    planned = scratch_bytes(description, StepSize(900, 64, 64, 3), quantized=bool(quantization))
    assert planned / 10 < taken <= planned


def test_partial_sums_of_attention_do_not_grow_with_the_context(tmp_path):
    """Few queries on many segments go in waves, which must not change a bit."""
    shape = {"num_attention_heads": 48, "num_key_value_heads": 1, "head_dim": 128, "hidden_size": 48}
    save_family(tmp_path, "llama", **shape, num_hidden_layers=1, max_position_embeddings=32768)
    ids, params = random_ids(24_000), SamplingParams(max_tokens=0, prompt_logprobs=3)
    scores = []
    for wanted in (2, 20):  # the latter has enough queries to keep two threads busy without waves
        with LLM(tmp_path, num_threads=2, max_num_batched_tokens=100) as llm:
            (output,) = llm.generate(ids, replace(params, prompt_logprobs_from=len(ids) - wanted))
            scores.append(output.prompt_logprobs[-1])
            assert llm.model.engine.runner.runtime.scratch_bytes < 2.5 * MIB  # all the segments would take 5
    assert scores[0] == scores[1]


def test_a_long_context_costs_what_the_global_layers_cost(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    model = save_family(tmp_path, "gemma3_text", num_hidden_layers=6, layer_types=kinds, max_position_embeddings=2048)
    with LLM(tmp_path, max_num_batched_tokens=40, prefix_cache_bytes=0) as llm:
        ids = random_ids(1000)
        np.testing.assert_allclose(all_logits(llm, ids), reference_logits(model, ids), atol=1e-3)
        pool, size = llm.model.engine.scheduler.block_manager, llm.model.plan.footprint
    touched = sum(pool.groups[spec.name].num_touched * spec.block_bytes for spec in size.groups)
    assert touched <= size.cache_bytes(1000) + size.groups[1].block_bytes < 1.4 * 63 * size.block_bytes
