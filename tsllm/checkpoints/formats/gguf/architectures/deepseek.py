"""The families with latent attention. llama.cpp has them all as deepseek2, but for Mistral 4."""

import functools
import math

import numpy as np

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures import glm
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import USUAL_STEPS, Config, Layer
from tsllm.checkpoints.formats.gguf.rope import trained_length
from tsllm.checkpoints.formats.gguf.source import Json, Source
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantized.coded import as_matrices, as_rows, joined

_SOFTMAX, _SIGMOID = 1, 2  # as an expert_gating_func
_MISTRAL4_BETA = 0.1  # of the published model, which the converter leaves out
_NAMES = glm.NAMES | {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}


def _latent(s: Source, *, is_mistral4: bool = False) -> Json:
    keys, heads = s.keys, s.one("attention.head_count")
    rank, rotary = keys["attention.kv_lora_rank"], keys["rope.dimension_count"]
    # Newer files give the sizes of the cache's one head under the usual keys.
    key, value = (
        keys.get(f"attention.{part}_length_mla") or keys[f"attention.{part}_length"] for part in ("key", "value")
    )
    keys.require("attention.value_length", value, rank)
    config = {"kv_lora_rank": rank, "q_lora_rank": keys.get("attention.q_lora_rank") or None}
    config |= {"qk_rope_head_dim": rotary, "qk_nope_head_dim": key - rotary, "v_head_dim": value}
    config |= {"num_key_value_heads": heads, "head_dim": ..., "attention_bias": s.has("attn_kv_a_mqa.bias")}
    config |= {"rope_parameters": _rope(s, is_mistral4=is_mistral4)} | s.routed("n_routed_experts")
    config |= {
        "n_shared_experts": keys["expert_shared_count"],
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
    }
    return decoder(s, config | _family(s, config, is_mistral4=is_mistral4), rotates_a_part=True)


def _family(s: Source, config: Json, *, is_mistral4: bool) -> Json:
    """The router tells them apart. Early files of GLM-4.7-Flash do not say that theirs takes sigmoids."""
    s.keys.require("expert_gating_func", 0, _SOFTMAX, _SIGMOID)
    if (s.keys.get("expert_gating_func") or _SIGMOID * s.has("exp_probs_b.bias")) == _SIGMOID:
        return {"model_type": "deepseek_v3"}
    beta = s.keys.get("attention.temperature_scale", _MISTRAL4_BETA * is_mistral4)
    if not (is_mistral4 or beta or config["norm_topk_prob"]):
        method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
        return {"model_type": "deepseek_v2", "topk_method": method}
    s.keys.require("attention.temperature_length", 0, period := trained_length(s.keys))
    growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return {"model_type": "mistral4", "rope_parameters": config["rope_parameters"] | growth}


def _rope(s: Source, *, is_mistral4: bool) -> Json:
    """The file has a tenth of mscale_all_dim. It lacks mscale, which is 1 in Mistral 4, and otherwise the same."""
    options = s.rope()
    options.pop("partial_rotary_factor", None)
    if options["rope_type"] == "yarn" and (tenth := s.keys.get("rope.scaling.yarn_log_multiplier")):
        options["mscale_all_dim"] = all_dim = round(10 * tenth, 6)
        if s.keys.get("rope.scaling.yarn_attn_factor", 0) <= 1:
            growth = 0.1 * math.log(max(options["factor"], 1))
            ratio = (1 + growth) / (1 + growth * all_dim) if is_mistral4 else 1
            options["attention_factor"] = ratio * s.keys.get("rope.scaling.attn_factor", 1.0)
    return options


def _join_up_projections(layer: Layer, config: Config) -> None:
    """The converter splits kv_b_proj, and transposes each head's keys. Some files have the whole matrix too."""
    keys, values = layer.pop("attn_k_b.weight", None), layer.pop("attn_v_b.weight", None)
    if keys and values and "attn_kv_b.weight" not in layer:
        heads = config["num_attention_heads"]
        flipped = as_matrices(keys, heads, flipped=True)
        keys = as_rows(Tensor(flipped.dtype, flipped.shape, flipped.source, origin=keys.origin))
        parts = np.split(np.arange(keys.num_rows + values.num_rows), [keys.num_rows])
        layer["attn_kv_b.weight"] = joined(
            [keys, values], np.hstack([each.reshape(heads, -1) for each in parts]).ravel()
        )


_STEPS = (*USUAL_STEPS, _join_up_projections)
ARCHITECTURES = {
    "deepseek2": Architecture(_latent, _NAMES, layer_steps=_STEPS, prediction_head=glm.HEAD),
    "mistral4": Architecture(functools.partial(_latent, is_mistral4=True), _NAMES, layer_steps=_STEPS),
}
