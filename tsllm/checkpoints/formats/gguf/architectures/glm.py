"""GLM-4.5 and its successors with experts."""

from tsllm.checkpoints.formats.gguf.architecture import SIDES, Architecture, PredictionHead
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.source import Json, Source

_SIGMOID = 2  # as an expert_gating_func
NAMES = {f"ffn_{side}_shexp": f"mlp.shared_experts.{side}_proj" for side in SIDES} | {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias"
}
HEAD = PredictionHead("model.layers.{}.", "", ("eh_proj", "enorm", "hnorm", "shared_head.norm"))


def _glm4_moe(s: Source) -> Json:
    s.keys.require("expert_gating_func", 0, _SIGMOID)
    config = {
        "n_shared_experts": s.keys["expert_shared_count"],
        "first_k_dense_replace": s.keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": s.keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": s.keys.get("expert_weights_norm", False),
        "n_group": s.keys.get("expert_group_count") or 1,
        "topk_group": s.keys.get("expert_group_used_count") or 1,
    }
    config |= {"rope_parameters": {"partial_rotary_factor": 1.0} | s.rope(), "use_qk_norm": s.has("attn_q_norm.weight")}
    return decoder(s, config | {"model_type": "glm4_moe"} | s.routed("n_routed_experts"), rotates_a_part=True)


ARCHITECTURES = {"glm4moe": Architecture(_glm4_moe, NAMES, prediction_head=HEAD)}
