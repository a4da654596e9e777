"""Granite, dense and with experts."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import LLAMA_STEPS
from tsllm.checkpoints.formats.gguf.source import Json, Source

_NAMES = {f"ffn_{side}_exps.weight": f"block_sparse_moe.experts.{side}_proj" for side in ("gate_up", "down")} | {
    "ffn_gate_inp": "block_sparse_moe.router"
}


def _granite(s: Source) -> Json:
    """As in llama.cpp, a scale of 0 is none."""
    if not s.keys.get("rope.scaling.finetuned", True):
        raise s.keys.refusal("rope.scaling.finetuned", "which for Granite turns RoPE off. tsllm's always has it")
    scales = {
        "attention_multiplier": s.keys.get("attention.scale") or s.head_dim**-0.5,
        "embedding_multiplier": s.keys.get("embedding_scale") or 1.0,
        "residual_multiplier": s.keys.get("residual_scale") or 1.0,
        "logits_scaling": s.keys.get("logit_scale") or 1.0,
    }
    routed = s.experts("num_local_experts") if s.keys.get("expert_count") else {}
    return decoder(s, {"model_type": "granitemoe" if routed else "granite"} | scales | routed)


ARCHITECTURES = dict.fromkeys(("granite", "granitemoe"), Architecture(_granite, _NAMES, layer_steps=LLAMA_STEPS))
