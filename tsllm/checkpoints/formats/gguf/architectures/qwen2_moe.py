"""Qwen2-MoE."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures.qwen3_5 import NAMES
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.source import Json, Source


def _qwen2_moe(s: Source) -> Json:
    """The first files do not give the experts' sizes, so they come from the tensors."""
    config = {
        "model_type": "qwen2_moe",
        "moe_intermediate_size": s.tensors["blk.0.ffn_down_exps.weight"].shape[-1],
        "shared_expert_intermediate_size": s.tensors["blk.0.ffn_down_shexp.weight"].shape[-1],
        "qkv_bias": s.has("attn_q.bias") or s.has("attn_qkv.bias"),
        "attention_bias": ...,
    }
    return decoder(s, config | s.experts())


ARCHITECTURES = {"qwen2moe": Architecture(_qwen2_moe, {key: new for key, new in NAMES.items() if "shexp" in key})}
