"""Random combinations of each family's options, as a config.json may spell them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from support.families import BASE, NATIVE, save_family
from support.models import random_ids, reference_logits
from tsllm import LLM
from tsllm.bench.quality import all_logits
from tsllm.errors import ModelError, UnsuitedError
from tsllm.models.registry import describe

LAYERS = 4
flag, one_of = st.booleans(), st.sampled_from
window = one_of([1, 7, 16, 33])
kinds = st.lists(one_of(["sliding_attention", "full_attention"]), min_size=LAYERS, max_size=LAYERS)
thetas = st.permutations([0, 300.0, 300.0, 1e4])
activation = one_of(["silu", "gelu_pytorch_tanh", "gelu_new"])
heads = {"head_dim": one_of([8, 16, 40])}
biased = {"attention_bias": flag}
top_k = {"num_experts_per_tok": st.integers(1, 4)}
sparse = top_k | {"norm_topk_prob": flag, "decoder_sparse_step": one_of([1, 2]), "mlp_only_layers": one_of([[], [1]])}
STRETCHED = {"factor": 3.0, "original_max_position_embeddings": 32}
ropes = one_of(
    [
        {"rope_type": "default", "rope_theta": 300.0},
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.5},
        {"rope_type": "yarn", "rope_theta": 500.0, **STRETCHED},
        {"rope_type": "llama3", "rope_theta": 500.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED},
    ]
)
rope = {"rope_parameters": ropes}
partial_rope = {"rope_parameters": st.builds(lambda r, p: r | {"partial_rotary_factor": p}, ropes, one_of([0.5, 1.0]))}
layered_rope = {"rope_parameters": st.fixed_dictionaries({"sliding_attention": ropes, "full_attention": ropes})}
qwen_windows = {"use_sliding_window": flag, "sliding_window": window, "max_window_layers": st.integers(0, 4)}
multipliers = {
    key: one_of([0.3, 1.0, 2.0]) for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling")
}
delta = {
    "layer_types": st.permutations(["linear_attention", "full_attention"] * 2),
    "linear_num_key_heads": one_of([1, 2, 4]),
    "linear_key_head_dim": one_of([8, 20]),
    "linear_value_head_dim": one_of([8, 40]),
    "linear_conv_kernel_dim": st.integers(2, 5),
}
gemma4 = {
    "sliding_window": window,
    "attention_k_eq_v": flag,
    "num_global_key_value_heads": one_of([1, 2]),
    "global_head_dim": one_of([16, 48]),
    "num_kv_shared_layers": st.integers(0, 2),
    "use_double_wide_mlp": flag,
    "hidden_size_per_layer_input": one_of([0, 8, 40]),
    "final_logit_softcapping": one_of([None, 2.0]),
}
latent = biased | {
    "num_key_value_heads": st.just(4),
    "q_lora_rank": one_of([None, 24]),
    "kv_lora_rank": one_of([8, 64, 72]),
    "v_head_dim": one_of([8, 32, 40]),
    "qk_rope_head_dim": one_of([8, 36]),
    "n_shared_experts": one_of([1, 2]),
    "n_group": one_of([2, 4]),
}
routed = {"norm_topk_prob": flag, "rope_interleave": flag}
OPTIONS = {
    "deepseek_v2": latent | rope | {"mlp_bias": flag, "topk_method": one_of(["greedy", "group_limited_greedy"])},
    "deepseek_v3": latent | rope | routed | {"first_k_dense_replace": st.integers(0, 2)},
    "glm4_moe_lite": latent | rope | routed | {"mlp_layer_types": st.permutations(["dense", "sparse"] * 2)},
    "mistral4": latent | routed | {"first_k_dense_replace": st.integers(0, 2)},
    "llama": heads | biased | rope | {"mlp_bias": flag, "hidden_act": activation},
    "mistral": heads | rope | {"sliding_window": st.none() | window},
    "ministral": heads | rope | {"sliding_window": window, "layer_types": kinds},
    "ministral3": heads | {"sliding_window": st.none() | window},
    "mixtral": heads | rope | top_k | {"sliding_window": st.none() | window},
    "qwen2": rope | qwen_windows,
    "qwen3": heads | biased | rope | qwen_windows,
    "qwen3_moe": heads | biased | sparse | qwen_windows,
    "smollm3": biased | rope | {"mlp_bias": flag, "no_rope_layer_interval": st.integers(1, 4),
                                "use_sliding_window": flag, "sliding_window": window},
    "granite": biased | rope | multipliers | {"mlp_bias": flag},
    "granite_swa": biased | rope | multipliers
    | {"sliding_window": window, "layer_types": st.none() | kinds, "layer_rope_theta": st.none() | thetas},
    "granitemoe_swa": top_k | {"layer_types": kinds, "shared_intermediate_size": one_of([0, 40])},
    "granitemoe": biased | multipliers | top_k,
    "granitemoehybrid": biased | multipliers | rope
    | {"layer_types": st.permutations(["mamba", "attention"] * 2), "position_embedding_type": one_of(["rope", "nope"]),
       "mamba_n_groups": one_of([1, 2, 4]), "mamba_d_conv": st.integers(2, 5), "mamba_conv_bias": flag,
       "mamba_proj_bias": flag, "mamba_expand": one_of([1, 3]), "num_local_experts": one_of([0, 4])},
    "phi3": {"partial_rotary_factor": one_of([0.25, 0.5, 1.0]), "sliding_window": st.none() | window},
    "olmo2": biased | rope,
    "olmo3": biased | layered_rope | {"sliding_window": window, "layer_types": kinds},
    "glm4_moe": heads | biased | partial_rope
    | {"use_qk_norm": flag, "norm_topk_prob": flag, "first_k_dense_replace": st.integers(0, 2),
       "n_shared_experts": one_of([1, 2]), "n_group": one_of([2, 4]), "topk_group": one_of([1, 2])},
    "gpt_oss": heads | biased | top_k | {"sliding_window": window, "layer_types": kinds,
                                         "swiglu_limit": one_of([0.5, 7.0]), "swiglu_alpha": one_of([1.0, 1.702])},
    "lfm2": rope | {"conv_bias": flag, "conv_L_cache": st.integers(2, 5), "block_auto_adjust_ff_dim": flag,
                    "block_ffn_dim_multiplier": one_of([1.0, 1.3]), "norm_eps": one_of([1e-5, 1e-2]),
                    "layer_types": st.permutations(["conv", "full_attention"] * 2)},
    "gemma3_text": heads | biased | layered_rope | {"sliding_window": window, "layer_types": kinds},
    "gemma4_text": heads | biased | gemma4,
    "gemma4_text moe": gemma4 | {"top_k_experts": st.integers(1, 4)},
    "qwen3_5_text": heads | biased | delta,
    "qwen3_5_moe_text": delta | top_k,
    "qwen3_next": biased | delta | sparse,
    "qwen2_moe": rope | qwen_windows | sparse | {"qkv_bias": flag, "layer_types": st.none()},
    "gemma2": heads | biased | rope | {"sliding_window": window, "layer_types": st.none() | kinds}
    | dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), one_of([None, 2.0])),
    "minimax_m2": top_k | rope | {"head_dim": one_of([16, 32]), "rotary_dim": one_of([None, 8, 16])},
    "lfm2_moe": top_k | {"use_expert_bias": flag, "norm_topk_prob": flag, "num_dense_layers": st.integers(0, 2),
                         "conv_bias": flag, "layer_types": st.permutations(["conv", "full_attention"] * 2)},
    "lfm3": heads | biased | layered_rope
    | {"use_sandwich_norm": flag, "use_attention_gate": flag, "sliding_window": window, "conv_bias": flag,
       "layer_types": st.none() | st.permutations(["conv", "conv", "full_attention", "sliding_attention"])},
}  # fmt: skip
COMMON = {"num_key_value_heads": one_of([1, 2, 4]), "tie_word_embeddings": flag, "intermediate_size": one_of([33, 96])}


def assert_native_equals(model, folder):
    ids = random_ids(50)
    with LLM(folder, max_num_batched_tokens=19) as llm:
        assert llm.model.runner_name == "native"
        np.testing.assert_allclose(all_logits(llm, ids), reference_logits(model, ids), atol=2e-3)


@pytest.mark.parametrize("family", OPTIONS)
@settings(max_examples=6)
@given(data=st.data())
def test_options(family, tmp_path_factory, data):
    options = data.draw(st.fixed_dictionaries(COMMON | OPTIONS[family]))
    if family != "lfm2":
        options["rms_norm_eps"] = data.draw(one_of([1e-6, 1e-2]))
    folder = tmp_path_factory.mktemp("options")
    assert_native_equals(save_family(folder, family, num_hidden_layers=LAYERS, **options), folder)


def rewritten(folder, config):
    """The model that transformers makes of the folder's weights under this config.json."""
    (folder / "config.json").write_text(json.dumps(config))
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("family", OPTIONS)
def test_keys_that_are_left_out_have_the_defaults_of_transformers(family, tmp_path):
    save_family(tmp_path, family)
    saved = json.loads((tmp_path / "config.json").read_text())
    sizes = {*BASE, *NATIVE[family], "model_type", "per_layer_config", "num_local_experts"}
    kept = sizes - {"max_position_embeddings", "rope_parameters", "sliding_window"}
    assert_native_equals(rewritten(tmp_path, {key: saved[key] for key in kept if key in saved}), tmp_path)


@pytest.mark.parametrize(
    ("family", "removed", "older"),
    [
        ("gemma3_text", ["rope_parameters", "layer_types"], {"rope_theta": 900.0, "rope_local_base_freq": 50.0,
         "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}),
        ("gemma4_text moe", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("olmo3", ["rope_parameters"], {"rope_theta": 500000, "rope_scaling": {"rope_type": "yarn", **STRETCHED}}),
        ("phi3", ["rope_parameters"], {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 64,
         "rope_scaling": {"type": "su", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}}),
        ("lfm2", ["layer_types", "intermediate_size", "tie_word_embeddings"], {"full_attn_idxs": [1],
         "block_ff_dim": 96, "tie_embedding": True, "block_use_swiglu": True, "conv_dim": 64, "num_heads": 4}),
        ("qwen3_5_text", ["layer_types"], {"full_attention_interval": 2, "attn_output_gate": True,
         "mlp_only_layers": [], "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}),
        ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rope_theta": 900, "rotary_dim": 4,
         "use_qk_norm": True, "qk_norm_type": "per_layer", "scoring_func": "sigmoid", "num_mtp_modules": 3}),
        ("qwen3_next", ["layer_types", "rope_parameters"], {"full_attention_interval": 2, "rope_theta": 900,
         "partial_rotary_factor": 0.5, "use_sliding_window": False}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 4}),
    ],
)  # fmt: skip
def test_the_spellings_that_were_published(family, removed, older, tmp_path):
    save_family(tmp_path, family)
    saved = json.loads((tmp_path / "config.json").read_text())
    config = {key: value for key, value in saved.items() if key not in removed} | older
    assert_native_equals(rewritten(tmp_path, config), tmp_path)


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "activation is 'relu'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "novel": 1}}, "RoPE parameters have 'novel'"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_value_that_is_not_implemented_is_named(family, change, reason):
    with pytest.raises(UnsuitedError, match=reason):
        describe(BASE | NATIVE[family] | {"model_type": family} | change)


@settings(max_examples=600)
@given(data=st.data())
def test_no_value_in_config_json_gets_past_as_another_kind_of_error(data):
    family = data.draw(one_of(list(OPTIONS)))
    config = BASE | NATIVE[family] | {"model_type": family.split()[0]}
    key = data.draw(one_of(sorted({*config, *OPTIONS[family], "auto_map", "architectures", "rope_scaling"})))
    value = data.draw(one_of([None, 0, -1, 1, 3, 10**30, 0.5, float("nan"), True, "", "x", [], [None], {}, {"a": 1}]))
    try:
        description = describe(config | {key: value})
    except ModelError as error:
        assert str(error)
    else:
        assert all(size > 0 for tie in description.ties() for size in tie[0].shape)
