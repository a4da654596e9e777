"""LFM2 with experts."""

from dataclasses import replace

from tsllm.checkpoints.formats.gguf.architectures import lfm2
from tsllm.checkpoints.formats.gguf.source import Json, Source

_SIGMOID = 2  # as an expert_gating_func
_DENSE = lfm2.ARCHITECTURES["lfm2"]
_NAMES = {f"ffn_{side}_exps.weight": f"feed_forward.experts.{side}_proj" for side in ("gate_up", "down")}
_NAMES |= {"ffn_gate_inp": "feed_forward.gate", "exp_probs_b.bias": "feed_forward.expert_bias"}


def _lfm2_moe(s: Source) -> Json:
    s.keys.require("expert_gating_func", _SIGMOID)
    config = s.routed() | {
        "model_type": "lfm2_moe",
        "num_dense_layers": s.keys.get("leading_dense_block_count", 0),
        "use_expert_bias": s.has("exp_probs_b.bias"),
        "routed_scaling_factor": s.keys.get("expert_weights_scale") or 1.0,
        "block_auto_adjust_ff_dim": ...,
    }
    return _DENSE.config(s) | config


ARCHITECTURES = {"lfm2moe": replace(_DENSE, config=_lfm2_moe, layer_names={**_DENSE.layer_names, **_NAMES})}
