"""gpt-oss."""

from functools import partial

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import (
    fuse_experts,
    split_attention,
)
from tsllm.checkpoints.formats.gguf.source import Json, Source

_NAMES = {f"ffn_{side}_exps.bias": f"mlp.experts.{side}_proj_bias" for side in ("gate_up", "down")} | {
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}
_STEPS = (split_attention, partial(fuse_experts, is_gpt_oss=True))


def _gpt_oss(s: Source) -> Json:
    rope = s.rope()
    s.keys.require("rope.freq_base_swa", rope["rope_theta"])
    config = s.taken(sliding_window="attention.sliding_window", intermediate_size="expert_feed_forward_length")
    config["layer_types"] = s.layer_types(2)
    config["rope_parameters"] = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope
    return decoder(s, config | {"model_type": "gpt_oss"} | s.experts("num_local_experts"))


ARCHITECTURES = {"gpt-oss": Architecture(_gpt_oss, _NAMES, layer_steps=_STEPS)}
