"""DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral 4: latent attention, with three ways of routing."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tsllm.models.blocks import Layer, Router, Vector
from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.latent import feed_forward, grouped_router, latent_attention, with_nextn_head
from tsllm.models.rope import rope_options


def deepseek_v2(b: Builder) -> Description:
    c = b.config
    c.require("topk_method", "greedy", "group_limited_greedy")
    count_key, has_groups = c.either("n_routed_experts", "num_experts"), c.get("topk_method") != "greedy"
    router = functools.partial(
        grouped_router, b, count_key=count_key, has_groups=has_groups, normalize=False, group_best=1
    )
    options, dense, bias = rope_options(c), c.size("first_k_dense_replace", least=0), c.flag("mlp_bias")
    return b.description(
        b.layer(i, latent_attention(b, i, options), *feed_forward(b, i, router if i >= dense else None, bias=bias))
        for i in range(b.num_layers)
    )


def deepseek_v3(b: Builder) -> Description:
    dense = b.config.size("first_k_dense_replace", least=0)
    # transformers saves Kimi K2.5's layers under the name of its tower's.
    return replace(_with_biased_sigmoids(b, lambda i: i < dense), renames=(("blocks.", "layers."),))


def glm4_moe_lite(b: Builder) -> Description:
    kinds = b.config.get("mlp_layer_types") or ["dense", *["sparse"] * b.num_layers]
    if len(kinds) < b.num_layers:
        raise ValueError(f"mlp_layer_types has {len(kinds)} entries for {b.num_layers} layers")
    return _with_biased_sigmoids(b, lambda i: kinds[i] != "sparse")


def _with_biased_sigmoids(b: Builder, is_dense: Callable[[int], bool]) -> Description:
    c, options = b.config, rope_options(b.config)
    count_key = c.either("n_routed_experts", "num_local_experts")

    def router(name: str) -> Router:
        bias = b.vector(f"{name}.e_score_correction_bias", c.size(count_key))
        return grouped_router(b, name, count_key, sigmoid=True, normalize=c.flag("norm_topk_prob"), choice_bias=bias)

    def layer(i: int) -> Layer:
        attention = latent_attention(b, i, options, interleaved=c.flag("rope_interleave"))
        return b.layer(i, attention, *feed_forward(b, i, None if i < b.num_layers and is_dense(i) else router))

    return with_nextn_head(b, layer, c.either("num_nextn_predict_layers", "num_mtp_layers"))


def mistral4(b: Builder) -> Description:
    c, options = b.config, rope_options(b.config)
    options.pop("partial_rotary_factor", None)  # the rotary key's share of a head
    growth, period = float(options.pop("llama_4_scaling_beta")), int(options["original_max_position_embeddings"])
    count_key, dense = c.either("n_routed_experts", "num_local_experts"), c.size("first_k_dense_replace", least=0)

    def router(name: str) -> Router:
        # With a bias, even one of zeros, groups are ranked by their experts' probabilities.
        zeros = Vector(c.size(count_key))
        return grouped_router(b, name, count_key, normalize=c.flag("norm_topk_prob"), choice_bias=zeros)

    def layer(i: int) -> Layer:
        attention = latent_attention(b, i, options, interleaved=c.flag("rope_interleave"))
        growing = replace(attention, growth=growth, growth_period=period)
        return b.layer(i, growing, *feed_forward(b, i, router if i >= dense else None))

    return b.description(map(layer, range(b.num_layers)))


_HEADS: dict[str, Any] = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V2 = _HEADS | {"max_position_embeddings": 2048, "first_k_dense_replace": 0, "topk_method": "greedy"}
_V2 |= {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
_ROUTED = _HEADS | {"n_shared_experts": 1, "norm_topk_prob": True, "rope_interleave": True, "num_experts_per_tok": 4}
_V3 = _ROUTED | {"max_position_embeddings": 4096, "first_k_dense_replace": 3, "moe_intermediate_size": 2048}
_V3 |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_GLM = _ROUTED | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "moe_intermediate_size": 1536}
_GLM |= {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
_GLM |= {"n_routed_experts": 64, "routed_scaling_factor": 1.8}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MISTRAL = _ROUTED | {"max_position_embeddings": 1 << 20, "first_k_dense_replace": 0, "moe_intermediate_size": 2048}
_MISTRAL |= {"kv_lora_rank": 256, "q_lora_rank": 1024, "qk_nope_head_dim": 64, "n_routed_experts": 128}

_V2_ASSUMES = {"moe_layer_freq": (1,), "scoring_func": ("softmax",), "norm_topk_prob": (False,)}
_V3_ASSUMES = {"moe_layer_freq": (1,), "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

FAMILIES = {
    "deepseek_v2": Family("DeepseekV2ForCausalLM", deepseek_v2, _V2, _V2_ASSUMES),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3, _V3, _V3_ASSUMES),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", glm4_moe_lite, _GLM, _V3_ASSUMES),
    "mistral4": Family("Mistral4ForCausalLM", mistral4, _MISTRAL | {"rope_parameters": _YARN}),
}
