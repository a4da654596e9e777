"""Qwen2 and Qwen3, also as the language models of Qwen-VL."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.source import Json, Source


def _qwen2(s: Source) -> Json:
    return decoder(s, {"model_type": "qwen2", "attention_bias": ...})


def _qwen3(s: Source) -> Json:
    if s.keys.get("expert_count"):
        return decoder(s, {"model_type": "qwen3_moe", "norm_topk_prob": True} | s.routed())
    return decoder(s, {"model_type": "qwen3"})


ARCHITECTURES = {
    **dict.fromkeys(("qwen2", "qwen2vl"), Architecture(_qwen2)),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), Architecture(_qwen3)),
}
