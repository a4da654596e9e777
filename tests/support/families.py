"""A tiny configuration for each family that docs/models.md lists, and the runner that it must get."""

import copy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Mistral4Config,
    Mistral4ForCausalLM,
)

from tsllm import SamplingParams

# transformers lists it only among the models that take images.
AutoModelForCausalLM.register(Mistral4Config, Mistral4ForCausalLM, exist_ok=True)

BASE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 211,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = {"num_key_value_heads": 2}
HEADS = GQA | {"head_dim": 16}
WINDOW = {"sliding_window": 24}  # longer than any sequence of the check at load
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
GEMMA4 = (
    HEADS
    | WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 211,
        "hidden_size_per_layer_input": 8,
    }
)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
QWEN3_5 = HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}

EXPERTS = MOE | {"num_experts": 4}
GLM = HEADS | MOE | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
LFM2 = GQA | {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3, "block_multiple_of": 8}
LFM3 = HEADS | WINDOW | {"layer_types": ["conv", "sliding_attention", "full_attention"], "num_hidden_layers": 3}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 40}
# With few heads, an indexer gives many groups a score of zero, and torch.topk settles such ties in no fixed way.
QWEN4 = QWEN3_5 | {"hc_count": 3, "hc_lowrank": 20, "output_gate_type": "sigmoid", "indexer_n_heads": 18}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_head_dim": 24, "indexer_budget": 16, "indexer_compress_ratio": 4}
QWEN4_MOE = QWEN3_5_MOE | QWEN4 | {"ple_layer_ids": [1], "ple_embed_dim": 48, "heads_per_ngram": 2}
QWEN4_MOE |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL3 = HEADS | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}
MSCALE = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
LATENT = MOE | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "q_lora_rank": 32}
LATENT |= {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
LATENT |= {"routed_scaling_factor": 1.5, "rope_parameters": MSCALE}
DEEPSEEK = LATENT | {"first_k_dense_replace": 1}
# A group of 48 channels ends within a slice of the CPU's, and a head of 12 or 24 within a vector.
NEMOTRON = HEADS | {"mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 10, "chunk_size": 16}
NEMOTRON_MOE = NEMOTRON | MOE | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 40}
GRANITE = GQA | {"attention_multiplier": 0.3, "residual_multiplier": 0.6, "shared_intermediate_size": 64}
GRANITE_H = GRANITE | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16, "num_local_experts": 0}
GRANITE_H |= {"layer_types": ["linear_attention", "full_attention"]}
CLIP = VISION | {"model_type": "clip_vision_model"}
QWEN2_VISION = QWEN_VISION | {"embed_dim": 16}


def wrapped(text, vision=VISION, **more):
    return {"text_config": BASE | text, "vision_config": vision, **more}


NATIVE = {
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "kv_lora_rank": 40, "topk_method": "group_limited_greedy",
                               "mlp_bias": True, "num_experts_per_tok": 3},
    "deepseek_v3": DEEPSEEK | {"attention_bias": True},
    "gemma2": HEADS | MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3": wrapped(HEADS | MIXED, mm_tokens_per_image=4),
    "gemma3_text": HEADS | MIXED | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "gemma4 moe": wrapped(GEMMA4_MOE | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 3.0},
                          VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text moe": GEMMA4_MOE,
    "gemma4_unified": wrapped(HEADS | MIXED | {"global_head_dim": 32}, None, audio_config=None),
    "gemma4_unified_text": HEADS | MIXED | {"global_head_dim": 32, "attention_k_eq_v": True},
    "glm4_moe": GLM | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": LATENT | {"rope_interleave": False, "rope_parameters": None, "v_head_dim": 32},
    "glm4v_moe": wrapped(GLM | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}, QWEN_VISION),
    "gpt_oss": HEADS | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0},
    "granite": GQA | {"attention_multiplier": 0.3, "logits_scaling": 2.0, "residual_multiplier": 0.6},
    "granite_swa": GQA | MIXED | {"attention_multiplier": 0.3, "layer_rope_theta": [500.0, 0]},
    "granitemoe": GQA | {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "num_local_experts": 4},
    "granitemoe_swa": GRANITE | MIXED | {"num_local_experts": 4},
    "granitemoehybrid": GRANITE_H,
    "granitemoehybrid moe": GRANITE_H | {"num_local_experts": 4, "mamba_n_groups": 2, "mamba_proj_bias": True,
                                         "position_embedding_type": "rope"},
    "granitemoeshared": GRANITE | {"num_local_experts": 4},
    "idefics3": wrapped(HEADS | {"model_type": "llama"}),
    "kimi_k25": wrapped(DEEPSEEK, VISION, projection_hidden_size=16),
    "lfm2": LFM2 | {"conv_bias": True},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm2_vl": wrapped(LFM2, projector_hidden_size=16),
    "lfm3": LFM3,
    "lfm3_vl": wrapped(LFM3, VISION | {"num_key_value_heads": 2}, projector_hidden_size=16),
    "llama": HEADS | {"attention_bias": True},
    "llava": wrapped(HEADS | {"model_type": "llama"}, CLIP),
    "llava_next": wrapped(HEADS | WINDOW | {"model_type": "mistral"}, CLIP),
    "llava_onevision": wrapped(GQA | {"model_type": "qwen2"}, CLIP),
    "minimax_m2": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 8},
    "ministral": HEADS | MIXED,
    "ministral3": MINISTRAL3,
    "mistral": HEADS | WINDOW,
    "mistral3": wrapped(MINISTRAL3 | {"model_type": "ministral3"}),
    "mistral4": LATENT | {"qk_nope_head_dim": 8, "rope_parameters": MSCALE | {"llama_4_scaling_beta": 0.3}},
    "mixtral": HEADS | WINDOW | {"num_local_experts": 4},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4},
    "nemotron_h moe": NEMOTRON_MOE | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "moe_latent_size": 32,
                                      "routed_scaling_factor": 1.5},
    "olmo2": GQA,
    "olmo3": GQA | MIXED,
    "phi3": GQA | WINDOW | {"partial_rotary_factor": 0.75},
    "qwen2": GQA,
    "qwen2_5_vl": wrapped(GQA | MROPE, QWEN_VISION),
    "qwen2_moe": GQA | MIXED | EXPERTS | {"use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "qwen2_vl": wrapped(GQA | MROPE, QWEN2_VISION),
    "qwen3": HEADS,
    "qwen3_5": wrapped(QWEN3_5, QWEN_VISION),
    "qwen3_5_moe": wrapped(QWEN3_5_MOE, QWEN_VISION),
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": HEADS | EXPERTS,
    "qwen3_next": QWEN3_5_MOE,
    "qwen3_vl": wrapped(HEADS | MROPE, QWEN_VISION),
    "qwen3_vl_moe": wrapped(HEADS | EXPERTS | MROPE | {"moe_intermediate_size": 24}, QWEN_VISION),
    "qwen4": wrapped(QWEN4, QWEN_VISION),
    "qwen4_exp": wrapped(QWEN4_MOE, QWEN_VISION),
    "qwen4_exp_text": QWEN4_MOE,
    "qwen4_moe": wrapped(QWEN4_MOE, QWEN_VISION),
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_text": QWEN4,
    "smollm3": GQA | {"no_rope_layer_interval": 2},
    "smolvlm": wrapped(HEADS | {"model_type": "llama"}),
}  # fmt: skip
PACKED = {
    "cohere2": HEADS | MIXED,
    "gemma": HEADS,
    "glm4": HEADS,
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "phi": {},
    "phimoe": GQA | WINDOW | {"num_local_experts": 4},
    "starcoder2": GQA | WINDOW,
}  # fmt: skip
SEQUENTIAL = {
    "bloom": {},
    "falcon": {},
    "jamba": GQA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "llama4_text": HEADS | {"attention_chunk_size": 24, "num_local_experts": 4, "intermediate_size_mlp": 96,
                            "no_rope_layers": [1, 0], "floor_scale": 20},
    "mamba": {},
}  # fmt: skip
# The other families already have every kind of block that these have, and every option of those blocks.
REPEATS = {
    *("glm4_moe_lite", "kimi_k25"),
    *("granitemoehybrid moe", "granitemoeshared", "nemotron_h"),
    *("granite_swa", "granitemoe_swa", "lfm2_moe", "lfm3_vl", "minimax_m2", "qwen2_moe"),
    *("gemma3_text", "gemma4_text moe", "gemma4_unified", "gemma4_unified_text", "glm4_moe", "granitemoe", "idefics3"),
    *("llava", "llava_onevision", "ministral", "mistral", "mistral3", "mixtral", "olmo3", "qwen2", "qwen2_5_vl"),
    *("qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_vl_moe", "smolvlm"),
    *("qwen4", "qwen4_exp", "qwen4_moe", "qwen4_moe_text", "qwen4_text"),
}


def in_ci_unless(large, families):
    """Parameters for a test, of which those in `large` run only with -m large."""
    return [pytest.param(name, marks=[pytest.mark.large] * (name in large)) for name in families]


def save_family(folder, family, **changes):
    """Returns the model that the files hold, with eager attention and experts."""
    options = copy.deepcopy((NATIVE | PACKED | SEQUENTIAL).get(family, {}) | changes)
    config = AutoConfig.for_model(family.split()[0], **(options if "text_config" in options else BASE | options))
    factory = AutoModelForImageTextToText if "text_config" in options else AutoModelForCausalLM
    torch.manual_seed(0)
    model = factory.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # transformers leaves biases at 0 and norms at 1
            scales = parameter.ndim == 1 and "bias" not in name
            parameter.add_(torch.randn_like(parameter) * 0.1) if scales else parameter.normal_(0, 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                buffer.add_(torch.randn_like(buffer) * 0.1)
    model.save_pretrained(folder)
    return model.eval()


def assert_serves_as(llm, model, tolerance=2e-4, lengths=(45, 70, 3)):
    """Prompts in chunks and in one batch, then decoding, against one eager forward of each whole sequence."""
    random = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, 200, (length,), generator=random).tolist() for length in lengths]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    errors = []
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        ids = torch.tensor(prompt + output.token_ids)
        with torch.no_grad():
            expected = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        got = torch.tensor([each.logprob for each in (*output.prompt_logprobs, *output.logprobs)])
        errors.append((got - expected).abs())
    # Rounding may send a token to another expert, so there the mean counts.
    error = torch.cat(errors).max() if tolerance < 0.01 else torch.cat(errors).mean()
    assert error < tolerance, error
