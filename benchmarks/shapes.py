"""The configurations of some published models, for random weights."""

from typing import Any

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _heads(heads: int, kv_heads: int, size: int) -> dict[str, Any]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


def _sizes(family: str, hidden: int, inner: int, layers: int, vocab: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocab}
    return {"model_type": family, "max_position_embeddings": 8192, **sizes}


SHAPES = {
    "Llama-3.1-8B": _sizes("llama", 4096, 14336, 32, 128256) | _heads(32, 8, 128),
    "Gemma-4-26B-A4B": _sizes("gemma4_text", 2816, 2112, 30, 262144) | _heads(16, 8, 256) | {
        "layer_types": ([SLIDING] * 5 + [FULL]) * 5, "sliding_window": 1024, "global_head_dim": 512,
        "num_global_key_value_heads": 2, "attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 128,
        "top_k_experts": 8, "moe_intermediate_size": 704, "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": _sizes("gpt_oss", 2880, 2880, 24, 201088) | _heads(64, 8, 64) | {
        "layer_types": [SLIDING, FULL] * 12, "sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4,
    },
    "Qwen3.5-35B-A3B": _sizes("qwen3_5_moe_text", 2048, 512, 40, 248320) | _heads(16, 2, 256) | {
        "layer_types": ([LINEAR] * 3 + [FULL]) * 10, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    },
    # Its table of n-grams has a two-hundredth of the published rows.
    "Qwen3.8-Flash-Next": _sizes("qwen4_exp_text", 2560, 640, 48, 248320) | _heads(24, 2, 256) | {
        "layer_types": ([LINEAR] * 3 + [FULL]) * 12, "linear_num_value_heads": 48, "output_gate_type": "sigmoid",
        "partial_rotary_factor": 0.25, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640,
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "ple_layer_ids": [2], "ngram_vocab_size_base": 100_000, "eos_token_id": 248044,
    },
    "GLM-4.5-Air": _sizes("glm4_moe", 4096, 10944, 46, 151552) | _heads(96, 8, 128) | {
        "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "attention_bias": True,
    },
    "DeepSeek-V2-Lite": _sizes("deepseek_v2", 2048, 10944, 27, 102400) | {
        "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 1,
        "n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "moe_intermediate_size": 1408,
    },
    "Kimi-K2": _sizes("deepseek_v3", 7168, 18432, 61, 163840) | {
        "num_attention_heads": 64, "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1,
    },
    "LFM2-1.2B": _sizes("lfm2", 2048, 12288, 16, 65536) | {
        "num_attention_heads": 32, "num_key_value_heads": 8,
        "layer_types": ["conv", "conv", FULL] * 3 + ["conv", FULL] * 3 + ["conv"],
    },
    "Granite-4.0-H-350M": _sizes("granitemoehybrid", 768, 2048, 32, 100352) | _heads(12, 4, 64) | {
        "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)], "mamba_n_heads": 48,
        "mamba_d_head": 32, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2,
        "num_local_experts": 0, "shared_intermediate_size": 2048, "tie_word_embeddings": True, "rms_norm_eps": 1e-5,
    },
    "Nemotron-3-Nano-30B-A3B": _sizes("nemotron_h", 2688, 1856, 52, 131072) | _heads(32, 2, 128) | {
        "layer_types": [{"M": LINEAR, "E": "moe", "*": FULL}[each] for each in "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"],
        "mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
}  # fmt: skip
