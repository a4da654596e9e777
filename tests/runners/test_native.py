"""The native runner against transformers' eager forward pass."""

from array import array

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.models import edit_json, random_ids, reference_logits, save_tiny, smol_folder
from tsllm import LLM, SamplingParams
from tsllm.bench.quality import PROSE, all_logits, compare
from tsllm.errors import SettingsError
from tsllm.native.abi import NativeError
from tsllm.native.runtime import instruction_sets
from tsllm.scheduling.sequence import Sequence, Span


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 256}
CASES = {
    "llama": {},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard": "60KB"},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "no grouping": {"num_key_value_heads": 6},
    "one KV head": {"num_key_value_heads": 1, "head_dim": 80},
    "mistral": {"family": "mistral", "sliding_window": 37},
    "qwen2": {"family": "qwen2"},
    "qwen2 window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 34, "attention_bias": True},
    "linear": rope("linear", factor=3.0),
    "dynamic": rope("dynamic", factor=3.0),
    "llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=8.0, **STRETCHED),
    "yarn": rope("yarn", **STRETCHED),
    "yarn options": rope("yarn", beta_fast=8.0, truncate=False, mscale=1.0, mscale_all_dim=0.5, **STRETCHED),
    "longrope": rope(
        "longrope",
        short_factor=[1.0, 1.1, 1.2, 1.5, 2.0, 3.0],
        long_factor=[4.0] * 6,
        original_max_position_embeddings=512,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(case, tmp_path):
    ids = random_ids(300)
    expected = reference_logits(save_tiny(tmp_path, **CASES[case]), ids)
    for name in instruction_sets():
        with LLM(tmp_path, instruction_set=name, dtype="float32") as llm:
            np.testing.assert_allclose(all_logits(llm, ids), expected, atol=5e-4, err_msg=name)


def test_a_config_in_the_older_spelling(tmp_path):
    expected = reference_logits(save_tiny(tmp_path, **rope("linear", factor=3.0)), ids := random_ids(40))
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=500, rope_scaling={"type": "linear", "factor": 3}
    )
    np.testing.assert_allclose(all_logits(LLM(tmp_path), ids), expected, atol=5e-4)


@pytest.mark.parametrize("oddity", ["mixed formats", "a head that differs from its tied embedding"])
def test_odd_checkpoints_run_as_in_transformers(oddity, tmp_path):
    save_tiny(tmp_path, dtype=torch.bfloat16)
    if oddity == "mixed formats":
        tensors = load_file(tmp_path / "model.safetensors")
        save_file({k: v.half() if "up_proj" in k else v.clone() for k, v in tensors.items()}, tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "model.safetensors")
    else:
        edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    dtype = "auto" if oddity == "mixed formats" else "float32"  # auto never rounds a matrix
    expected = reference_logits(
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), ids := random_ids(20)
    )
    np.testing.assert_allclose(all_logits(LLM(tmp_path, dtype=dtype), ids), expected, atol=5e-4)


@pytest.mark.parametrize(
    ("token", "block", "message"), [(211, 0, "token id"), (-1, 0, "token id"), (5, 10**9, "block id")]
)
def test_numbers_out_of_range_stop_at_the_native_boundary(tiny, token, block, message):
    sequence = Sequence([token])
    sequence.blocks.append(block)
    with pytest.raises(NativeError, match=message):
        LLM(tiny).model.engine.runner.run([Span(sequence, 0, array("i", [token]), 1)])


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=torch.float32)


def test_greedy_output_of_real_weights_equals_transformers(exact_smol, reference):
    prompts = ["The capital of France is", "def fibonacci(n):", "Il était une fois"]
    for output in exact_smol.generate(prompts, SamplingParams(max_tokens=24, temperature=0)):
        ids = output.prompt_token_ids
        assert (
            ids + output.token_ids
            == reference.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0].tolist()
        )


@pytest.fixture(scope="module")
def prose(smol, reference):
    """Its tokens, and transformers' logits for them."""
    ids = smol.model.input_processor.encode(PROSE.read_text())
    return ids, reference_logits(reference, ids)


@pytest.mark.parametrize(("quantization", "most"), [(None, 1e-4), ("int8", 0.005), ("int4", 0.2)])
def test_divergence_from_float32_on_prose(prose, quantization, most):
    ids, expected = prose
    with LLM(smol_folder(), quantization=quantization, dtype="auto" if quantization else "float32") as llm:
        assert compare(expected, all_logits(llm, ids), ids).kl_divergence <= most


@pytest.mark.parametrize(
    ("settings", "most"),
    [({"dtype": "bfloat16"}, 1e-3), ({"kv_cache_dtype": "int16"}, 1e-4), ({"kv_cache_dtype": "int8"}, 0.01)],
)
def test_divergence_with_rounded_inputs_or_caches(prose, settings, most):
    ids, expected = (each[:300] for each in prose)
    with LLM(smol_folder(), **{"dtype": "float32"} | settings) as llm:
        assert compare(expected, all_logits(llm, ids), ids).kl_divergence <= most


def test_an_int8_cache_takes_about_half_the_memory_of_the_default(tmp_path):
    save_tiny(tmp_path, head_dim=64)
    sizes = [
        LLM(tmp_path, quantization="int8", kv_cache_dtype=kv).model.plan.footprint.block_bytes
        for kv in ("int8", "auto")
    ]
    assert 0.5 < sizes[0] / sizes[1] < 0.54
    with pytest.raises(SettingsError, match="only the native runner"):
        LLM(tmp_path, kv_cache_dtype="int8", runner="packed")
