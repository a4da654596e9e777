"""Each key of a GGUF file is applied as llama.cpp applies it, harmless, or refused by name."""

import numpy as np
import pytest
import torch
from gguf import PoolingType
from transformers import AutoModelForCausalLM

from support.gguf_samples import rewrite, sample_model, sample_tokenizer
from support.models import reference_logits
from support.published import IDS, SMALL, build, logits
from tsllm import LLM, SamplingParams
from tsllm.checkpoints.formats.gguf.header import read_header
from tsllm.checkpoints.formats.gguf.vocabulary import write_tokenizer
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError
from tsllm.text.tokenizer.tokenizer import Tokenizer

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
SHORT, LONG = np.linspace(1, 3, 8, dtype=np.float32), np.full(8, 4, np.float32)
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT.tolist(), "long_factor": LONG.tolist(), "factor": 2.0}
FULL, SLIDING = "full_attention", "sliding_attention"

# A sample, the changes to its keys, and the changes to its config.json that mean the same.
APPLIED = {
    "scale_linear": ("llama", {"rope.scale_linear": 4.0}, {"rope": LINEAR}),
    "a factor with no type": ("qwen2", {"rope.scaling.factor": 4.0, "rope.scale_linear": 2.0}, {"rope": LINEAR}),
    "a factor with the type none": ("llama", {"rope.scaling.factor": 4.0, "rope.scaling.type": "none"}, {}),
    "a factor of 0": ("llama", {"rope.scaling.factor": 0.0, "rope.scaling.type": "linear"}, {}),
    "yarn with no length": ("qwen3", YARN_KEYS, {"rope": YARN}),
    "yarn's attn_factor": (
        "qwen3",
        YARN_KEYS | {"rope.scaling.attn_factor": 1.5},
        {"rope": YARN | {"attention_factor": 1.5 * (1 + 0.1 * np.log(4))}},
    ),
    "a yarn_attn_factor that is a multiplier": (
        "qwen3",
        YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.878},
        {"rope": YARN},
    ),
    "yarn_log_multiplier without a temperature": (
        "ministral3",
        {"attention.temperature_scale": None},
        {"rope": {"llama_4_scaling_beta": 0.0}},
    ),
    "longrope in a Llama": (
        "llama",
        {
            "rope.scaling.original_context_length": 128,
            "rope.scaling.attn_factor": 1.25,
            "rope.scaling.type": "longrope",
        },
        {"rope": LONGROPE | {"original_max_position_embeddings": 128, "attention_factor": 1.25}},
    ),
    "Phi-3's attn_factor": ("phi3", {"rope.scaling.attn_factor": 1.5}, {"rope": {"attention_factor": 1.5}}),
    "Granite without scales": (
        "granite",
        {"attention.scale": None, "residual_scale": 0.0, "ssm.state_size": 16, "expert_count": 0},
        {"attention_multiplier": 0.25, "residual_multiplier": 1.0},
    ),
    "GLM without a norm or a scale": (
        "glm4_moe",
        {"expert_weights_norm": None, "expert_weights_scale": None},
        {"norm_topk_prob": False, "routed_scaling_factor": 1.0},
    ),
    "gpt-oss's pattern": (
        "gpt_oss",
        {"attention.sliding_window_pattern": [False, True]},
        {"layer_types": [FULL, SLIDING]},
    ),
    "OLMo's usual pattern": ("olmo3", {"attention.sliding_window_pattern": None}, {"layer_types": [SLIDING] * 2}),
    "Gemma's period": ("gemma3_text", {"attention.sliding_window_pattern": 2}, {"layer_types": [SLIDING, FULL] * 3}),
    "Gemma with zeros": (
        "gemma3_text",
        {"attention.sliding_window": 0, "final_logit_softcapping": 0.0},
        {"layer_types": [FULL] * 6, "final_logit_softcapping": None},
    ),
    "a count for each layer": ("qwen3_moe", {"expert_used_count": [3, 3]}, {"num_experts_per_tok": 3}),
    "keys that do nothing": (
        "qwen2",
        {"use_parallel_residual": True, "attention.sliding_window": 8, "pooling_type": 0, "attention.clamp_kqv": 0.0},
        {},
    ),
}


def changed(sample, name, folder, keys, tensors=()):
    """Keys that are not general or the tokenizer's go under the architecture's name."""
    prefix = read_header(sample(name))[0]["general.architecture"]
    keys = {key if key.startswith(("general.", "tokenizer.")) else f"{prefix}.{key}": v for key, v in keys.items()}
    return rewrite(sample(name), folder / "model.gguf", keys=keys, tensors=tensors)


def applied(case, sample, folder):
    name, keys, _ = APPLIED[case]
    factors = {"rope_factors_short.weight": (SHORT, None), "rope_factors_long.weight": (LONG, None)}
    return changed(sample, name, folder, keys, factors if case.startswith("longrope") else ())


@pytest.mark.parametrize("case", APPLIED)
def test_a_key_means_what_it_does_in_config_json(case, sample, tmp_path):
    name, _, options = APPLIED[case]
    original = sample_model(tmp_path / "original", name)
    original.config.rope_parameters |= options.get("rope", {})
    original.config.update({key: value for key, value in options.items() if key != "rope"})
    model = AutoModelForCausalLM.from_config(original.config, attn_implementation="eager").eval()
    model.load_state_dict(original.state_dict())
    got = logits(applied(case, sample, tmp_path), kv_cache_dtype="float32")
    np.testing.assert_allclose(got, reference_logits(model, IDS), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "rope.scaling.type", "novel"),
        ("llama", "rope.scaling.attn_factor", 1.5),
        ("llama", "rope.dimension_count", 8),
        ("llama", "attention.value_length", 8),
        ("llama", "attention.key_length_swa", 8),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.causal", False),
        ("llama", "classifier_free_guidance", True),
        ("llama", "a_key_of_tomorrow", 1),
        ("llama llama3", "rope.scaling.factor", 2.0),
        ("qwen3", "pooling_type", int(PoolingType.RANK)),
        ("qwen3", "pooling_type", 9),
        ("qwen3", "classifier.output_labels", ["yes", "no"]),
        ("qwen3", "embedding_length_out", 32),
        ("qwen3_moe", "expert_group_count", 2),
        ("qwen3_moe", "expert_used_count", [1, 2]),
        ("glm4_moe", "expert_gating_func", 1),
        ("gpt_oss", "rope.freq_base_swa", 1000.0),
        ("lfm2", "attention.sliding_window", 8),
        ("lfm2", "decision.block_count", 1),
        ("mistral", "realtime_delay_tokens", 6),
        ("llama", "tokenizer.ggml.normalizer.strip_accents", True),
        ("llama", "tokenizer.ggml.metaspace.prepend_scheme", "first"),
        ("llama", "general.sampling.novel", 0.5),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(name, key, value, sample, tmp_path):
    with pytest.raises(ModelError, match=key):
        find_checkpoint(changed(sample, name, tmp_path, {key: value}))


@pytest.mark.parametrize("kind", [PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST], ids=lambda kind: kind.name)
def test_an_embedder_pools_and_ends_its_texts_as_the_file_says(kind, sample, tmp_path):
    path = changed(sample, "qwen3", tmp_path, {"pooling_type": int(kind), "tokenizer.ggml.add_eos_token": True})
    tokenizer, text = sample_tokenizer(), "Hello the world"
    with torch.no_grad():
        ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
        states = sample_model(tmp_path / "original", "qwen3").model(ids).last_hidden_state[0].numpy()
    expected = {"MEAN": states.mean(0), "CLS": states[0], "LAST": states[-1]}[kind.name]
    for source in (path, build(path, tmp_path).write()):
        with LLM(source, kv_cache_dtype="float32", **SMALL) as llm:
            np.testing.assert_allclose(llm.embed(text)[0], expected / np.linalg.norm(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temp": -1.0, "top_k": -1, "min_p": 0.05}, {"temperature": 0, "top_k": 0, "min_p": 0.05}),
        ({"penalty_repeat": 1.1, "penalty_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}),
        ({"penalty_last_n": 64, "mirostat": 0, "mirostat_tau": 5.0, "xtc_threshold": 0.1}, {}),
        ({"sequence": "temp;top-k;min_p", "temp": 0.5, "top_k": 9}, {"temperature": 0.5, "top_k": 9}),
    ],
    ids=str,
)
def test_sampling_keys(keys, expected, sample, tmp_path):
    path = changed(sample, "llama", tmp_path, {f"general.sampling.{key}": value for key, value in keys.items()})
    assert find_checkpoint(path).generation_config == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [("mirostat", 2), ("xtc_probability", 0.5), ("penalty_last_n", 64), ("sequence", "penalties;top_p;temperature")],
)
def test_a_sampler_that_tsllm_lacks_is_refused_until_it_is_dropped(key, value, sample, tmp_path):
    keys = {key: value, "penalty_repeat": 1.1, "temp": 0.5, "top_p": 0.9}
    path = changed(sample, "llama", tmp_path, {f"general.sampling.{key}": value for key, value in keys.items()})
    with pytest.raises(ModelError, match=f"override_generation_config={{general.sampling.{key}: null}}"):
        LLM(path, **SMALL)
    llm = LLM(path, override_generation_config=f"{{general.sampling.{key}: null}}", **SMALL)
    assert llm.model.input_processor.defaults.sampling["top_p"] == 0.9


def test_suppressed_tokens_never_come(sample, tmp_path):
    greedy = SamplingParams(max_tokens=8, temperature=0)
    usual = LLM(sample("llama"), **SMALL).generate(IDS, greedy)[0].token_ids
    path = changed(sample, "llama", tmp_path, {"tokenizer.ggml.suppress_tokens": usual})
    assert not set(LLM(path, **SMALL).generate(IDS, greedy)[0].token_ids) & set(usual)


TOKENS = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "A", "é", "<|im_end|>", "<sep>"]
TYPES = [2, 3, 3, 1, 1, 1, 1, 1, 1, 3]


@pytest.mark.parametrize(
    ("keys", "text", "ids", "ends"),
    [
        ({}, "a</s>a", [1, 5, 2, 5], [2, 8]),
        ({"padding_token_id": 2**32 - 1, "add_eos_token": True}, "a", [1, 5, 2], [2, 8]),
        ({"add_bos_token": False, "add_eos_token": True, "eos_token_id": 9}, "a", [5, 9], [2, 8, 9]),
        ({"fim_sep_token_id": 9, "prefix_token_id": 3, "seperator_token_id": 9}, "<|im_end|>", [1, 8], [2, 8, 9]),
        ({"token_type": None, "scores": None}, "a a", [1, 5, 5], [2, 8]),
        ({"add_space_prefix": False}, "a a", [1, 4, 5], [2, 8]),
        ({"metaspace.prepend_scheme": "first"}, "a a</s>a", [1, 5, 5, 2, 4], [2, 8]),
        ({"normalizer.nfc": True, "normalizer.lowercase": True}, "AE\u0301", [1, 5, 7], [2, 8]),
        ({"model": "gemma4", "merges": ["▁ a"], "add_bos_token": False, "bos_token_id": 1}, "a a", [1, 4, 5], [2, 8]),
    ],
    ids=str,
)
def test_tokenizer_keys(keys, text, ids, ends, tmp_path):
    keys = {"model": "llama", "tokens": TOKENS, "token_type": TYPES, "scores": [0.0] * len(TOKENS)} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    assert write_tokenizer(metadata | {"general.architecture": "llama"}, tmp_path) == ends
    assert Tokenizer(tmp_path).encode(text) == ids
