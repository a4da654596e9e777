"""GLM-4 MoE: experts chosen by biased sigmoids within groups, beside shared ones."""

from tsllm.models.blocks import Block, Vector
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description


def glm4_moe(b: Builder) -> Description:
    c = b.config
    rope, bias, norms = b.rope(partial=True), c.flag("attention_bias"), c.flag("use_qk_norm")
    dense = c.size("first_k_dense_replace", least=0)
    layers = []
    for i in range(b.num_layers + 1):  # the further one is the prediction head's
        routed = _experts(b, f"layers.{i}.mlp")
        feed_forward = [b.mlp(f"layers.{i}.mlp")] if i < min(dense, b.num_layers) else routed
        layers.append(b.layer(i, b.attention(i, rope, bias=bias, head_norms=norms), *feed_forward))
    # Layers that predict further tokens follow the last one. The first of them drafts them all.
    further = range(b.num_layers, b.num_layers + max(1, c.size("num_nextn_predict_layers", 0, least=0, most=64)))
    spare = tuple(f"layers.{i}." for i in further)
    return b.description(layers[:-1], prediction_head=b.nextn_head(layers[-1]), spare_tensors=spare)


def _experts(b: Builder, name: str) -> list[Block]:
    c = b.config
    count_key = c.either("n_routed_experts", "num_local_experts")
    count, size, groups = c.size(count_key), c.size("moe_intermediate_size"), c.size("n_group", 1)
    if count % groups or count < 2 * groups:
        raise ValueError(f"{count} experts do not form {groups} groups of two or more")
    router = b.router(
        f"{name}.gate",
        count_key,
        sigmoid=True,
        normalize=c.flag("norm_topk_prob"),
        choice_bias=b.vector(f"{name}.gate.e_score_correction_bias", count),
        expert_scale=Vector(count, offset=c.number("routed_scaling_factor", 1)),
        groups=groups,
        top_groups=c.size("topk_group", 1, most=groups),
    )
    routed, shared = b.experts(f"{name}.experts", router, size), c.size("n_shared_experts")
    return [routed, b.mlp(f"{name}.shared_experts", shared * size)]


_GLM = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
_GLM |= {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
_GLM |= {"first_k_dense_replace": 1, "norm_topk_prob": True}

FAMILIES = {
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe, _GLM),
    "glm4v_moe_text": Family(None, glm4_moe, _GLM | {"max_position_embeddings": 65536, "attention_bias": True}),
}
