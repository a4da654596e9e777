"""GGUF files of further families, made as those of gguf_samples.py are."""

from pathlib import Path

from support.gguf_samples import record

RECORDED = Path(__file__).with_suffix(".tar.xz")
SAMPLES = {
    "gemma2": {"query_pre_attn_scalar": 16},
    "granite_swa": {"layer_rope_theta": [10000.0, 0], "no_rope_layers": [1, 0]},
    "granitemoe_swa": {},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "lfm3": {},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "qwen2_moe": {"use_sliding_window": False, "layer_types": None},
    "qwen3_next": {"linear_value_head_dim": 32, "linear_key_head_dim": 16, "shared_expert_intermediate_size": 32},
}

if __name__ == "__main__":
    record(RECORDED, SAMPLES)
