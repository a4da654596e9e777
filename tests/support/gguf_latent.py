"""GGUF files of the families with latent attention. gguf_samples.py says how they are made."""

from pathlib import Path

from support.families import BASE, MSCALE, NATIVE, VISION
from support.gguf_samples import record

RECORDED = Path(__file__).with_suffix(".tar.xz")
# GGUF has no key for the order of RoPE's pairs, for mscale or for Mistral 4's growth, which are as published.
_WHOLE_BLOCKS = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16, "attention_bias": False}
_YARN = {"rope_parameters": MSCALE | {"mscale": 0.7}}
_MISTRAL4 = BASE | NATIVE["mistral4"] | _WHOLE_BLOCKS | {"model_type": "mistral4", "first_k_dense_replace": 0}
SAMPLES = {
    "deepseek_v2": _WHOLE_BLOCKS | _YARN | {"mlp_bias": False},
    "deepseek_v3": _WHOLE_BLOCKS | _YARN | {"scoring_func": "sigmoid"},
    "glm4_moe_lite": _WHOLE_BLOCKS | {"rope_interleave": True, "first_k_dense_replace": 1},
    "mistral3": {
        "text_config": _MISTRAL4 | {"rope_parameters": MSCALE | {"llama_4_scaling_beta": 0.1}},
        "vision_config": VISION,
    },
}

if __name__ == "__main__":
    record(RECORDED, SAMPLES)
