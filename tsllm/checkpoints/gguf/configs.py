"""From GGUF's metadata to the config.json that the model had, as far as its text goes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.checkpoints.tensors import Tensor
from tsllm.errors import ModelError, shown

Json = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Source:
    """`keys` are the metadata under the architecture's name, without that name."""

    keys: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    @property
    def layers(self) -> int:
        return int(self.keys["block_count"] - self.keys.get("nextn_predict_layers", 0))

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def each(self, key: str) -> list[Any]:
        """A value that may be given for each layer."""
        value = self.keys[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def taken(self, **names: str) -> Json:
        """Those of these keys that the file has, under config.json's names."""
        return {name: self.keys[key] for name, key in names.items() if key in self.keys}

    @property
    def head_dim(self) -> int:
        usual = self.keys["embedding_length"] // max(self.each("attention.head_count"))
        return int(self.keys.get("attention.key_length", usual))

    def rope(self) -> Json:
        kind = self.keys.get("rope.scaling.type", "none")
        options = {"rope_type": "default", "rope_theta": self.keys.get("rope.freq_base", 10_000.0)}
        if (rotated := self.keys.get("rope.dimension_count", self.head_dim)) != self.head_dim:
            options["partial_rotary_factor"] = rotated / self.head_dim
        if kind in ("linear", "yarn"):
            options |= {"rope_type": kind, "factor": self.keys["rope.scaling.factor"]}
        if kind == "yarn":
            options |= self.taken(
                original_max_position_embeddings="rope.scaling.original_context_length",
                **{name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")},
                attention_factor="rope.scaling.yarn_attn_factor",
            )
        return options


def config_of(architecture: str, source: Source) -> Json:
    if architecture not in _ARCHITECTURES:
        raise ModelError(
            f"The GGUF file is of the architecture {shown(architecture)}, and tsllm reads {', '.join(_ARCHITECTURES)}."
        )
    if source.keys.get("attention.causal") is False:
        raise ModelError("The GGUF file is of an embedding model, not of a causal language model.")
    if not 1 <= source.layers <= source.keys["block_count"] <= MAX_LAYERS:
        raise ModelError(f"The GGUF file's block_count gives it {source.layers} layers, not 1 to {MAX_LAYERS}.")
    heads = max(source.each("attention.head_count"))
    config = {
        "num_hidden_layers": source.layers,
        "hidden_size": source.keys["embedding_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": max(source.each("attention.head_count_kv"))
        if "attention.head_count_kv" in source.keys
        else heads,
        "head_dim": source.head_dim,
        "vocab_size": source.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": source.keys["context_length"],
        "rms_norm_eps": source.keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": source.rope(),
        "tie_word_embeddings": "output.weight" not in source.tensors,
    }
    if "feed_forward_length" in source.keys:
        config["intermediate_size"] = source.each("feed_forward_length")[0]
    if source.has("attn_q.bias") or source.has("attn_qkv.bias"):
        config["attention_bias"] = True
    if source.has("ffn_up.bias"):
        config["mlp_bias"] = True
    config |= _ARCHITECTURES[architecture](source)
    return {key: value for key, value in config.items() if value is not ...}


def _experts(s: Source, count: str = "num_experts") -> Json:
    return s.taken(**{count: "expert_count"}, num_experts_per_tok="expert_used_count")


def _routed(s: Source, count: str = "num_experts") -> Json:
    return _experts(s, count) | s.taken(moe_intermediate_size="expert_feed_forward_length")


def _kinds(flags: list[Any], when_set: str) -> list[str]:
    return [when_set if flag else _FULL for flag in flags]


def _llama(s: Source) -> Json:
    if s.keys.get("expert_count"):
        return {"model_type": "mixtral"} | _experts(s, "num_local_experts")
    if "rope_freqs.weight" not in s.tensors:
        return {"model_type": "llama"}
    return {"model_type": "llama", "rope_parameters": s.rope() | _llama3_scaling(s)}


def _llama3_scaling(s: Source) -> Json:
    """The file has each frequency's divisor. Between 1 and the factor, their inverses lie on a line."""
    divisors, trained = s.tensors["rope_freqs.weight"].read_floats().astype(float), 8192
    turns = trained / (2 * math.pi) * s.rope()["rope_theta"] ** -np.linspace(0, 1, len(divisors), endpoint=False)
    factor, low, high = float(divisors.max()), 1.0, 4.0
    if factor == 1:
        return {}
    share = (1 / divisors - 1 / factor) / (1 - 1 / factor)
    if (between := (share > 0) & (share < 1)).sum() > 1:
        width, low = map(float, np.polyfit(share[between], turns[between], 1))
        high = low + width
    if not np.allclose(np.clip((turns - low) / (high - low), 0, 1), share, atol=1e-4):
        raise ModelError("The GGUF file's rope_freqs are not those of Llama 3's scaling.")
    scaling = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return scaling | {"rope_type": "llama3", "original_max_position_embeddings": trained}


def _mistral3(s: Source) -> Json:
    if "attention.temperature_scale" not in s.keys:
        return {"model_type": "mistral", "sliding_window": None}
    more = s.taken(
        llama_4_scaling_beta="attention.temperature_scale", mscale_all_dim="rope.scaling.yarn_log_multiplier"
    )
    return {"model_type": "ministral3", "rope_parameters": s.rope() | {"mscale": 1.0} | more}


def _smollm3(s: Source) -> Json:
    rotates = s.keys.get("attention.rope_pattern")
    return {"model_type": "smollm3"} | ({"no_rope_layers": list(map(int, rotates))} if rotates else {})


def _granite(s: Source) -> Json:
    scales = s.taken(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    routed = _experts(s, "num_local_experts") if s.keys.get("expert_count") else {}
    return {"model_type": "granitemoe" if routed else "granite"} | scales | routed


def _qwen2(s: Source) -> Json:
    return {"model_type": "qwen2", "attention_bias": ...}


def _qwen3(s: Source) -> Json:
    return (
        {"model_type": "qwen3_moe", "norm_topk_prob": True} | _routed(s)
        if s.keys.get("expert_count")
        else {"model_type": "qwen3"}
    )


def _qwen35(s: Source) -> Json:
    config = s.taken(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    config["linear_value_head_dim"] = s.keys["ssm.inner_size"] // s.keys["ssm.time_step_rank"]
    config["layer_types"] = _kinds([f"blk.{i}.ssm_a" in s.tensors for i in range(s.layers)], "linear_attention")
    config["rope_parameters"] = {"partial_rotary_factor": 1.0} | s.rope()
    if not s.keys.get("expert_count"):
        return config | {"model_type": "qwen3_5_text"}
    shared = s.taken(shared_expert_intermediate_size="expert_shared_feed_forward_length")
    return config | {"model_type": "qwen3_5_moe_text"} | _routed(s) | shared


def _gemma(s: Source) -> Json:
    sliding = {"rope_type": "default", "rope_theta": s.keys.get("rope.freq_base_swa", 10_000.0)}
    config = s.taken(sliding_window="attention.sliding_window", final_logit_softcapping="final_logit_softcapping")
    if isinstance(pattern := s.keys.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = _kinds(pattern, _SLIDING)
    elif pattern or "sliding_window" not in config:
        config["sliding_window_pattern"] = pattern or 1
    return config | {"rope_parameters": {_FULL: s.rope(), _SLIDING: sliding}}


def _gemma3(s: Source) -> Json:
    """The file does not say how queries are scaled. Only the largest model, of 62 layers, differs from the rest."""
    scalar = s.keys["embedding_length"] // s.keys["attention.head_count"] if s.layers == 62 else s.head_dim
    return _gemma(s) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(s: Source) -> Json:
    config, sizes, kv_heads = _gemma(s), s.each("feed_forward_length"), s.each("attention.head_count_kv")
    full, sliding = (config["layer_types"].index(kind) for kind in (_FULL, _SLIDING))
    share = float((s.tensors["rope_freqs.weight"].read_floats() == 1).mean())  # the others are all but infinite
    config["rope_parameters"][_FULL] |= {"rope_type": "proportional", "partial_rotary_factor": share}
    config |= {
        "model_type": "gemma4_text",
        "head_dim": s.keys["attention.key_length_swa"],
        "global_head_dim": s.head_dim,
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not any(f"blk.{full}.attn_{part}.weight" in s.tensors for part in ("v", "qkv")),
        "num_kv_shared_layers": s.keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": s.keys.get("embedding_length_per_layer_input", 0),
    }
    if table := s.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    if s.keys.get("expert_count"):
        config |= {"enable_moe_block": True} | _routed(s)
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _phi3(s: Source) -> Json:
    trained, rope = s.keys.get("rope.scaling.original_context_length", s.keys["context_length"]), s.rope()
    if "rope_factors_long.weight" in s.tensors:
        factors = {
            f"{k}_factor": s.tensors[f"rope_factors_{k}.weight"].read_floats().tolist() for k in ("short", "long")
        }
        rope |= {"rope_type": "longrope"} | factors
    window = s.keys.get("attention.sliding_window") or None
    config = {"original_max_position_embeddings": trained, "rope_parameters": rope, "sliding_window": window}
    return config | {"model_type": "phi3"}


def _olmo2(s: Source) -> Json:
    if not s.keys.get("attention.sliding_window"):
        return {"model_type": "olmo2"}
    theta = s.keys.get("rope.freq_base_swa", s.rope()["rope_theta"])
    ropes = {_FULL: s.rope(), _SLIDING: {"rope_type": "default", "rope_theta": theta}}
    kinds = _kinds(s.keys["attention.sliding_window_pattern"], _SLIDING)
    config = {"model_type": "olmo3", "layer_types": kinds, "rope_parameters": ropes}
    return config | s.taken(sliding_window="attention.sliding_window")


def _glm4_moe(s: Source) -> Json:
    config = s.taken(
        n_shared_experts="expert_shared_count",
        first_k_dense_replace="leading_dense_block_count",
        routed_scaling_factor="expert_weights_scale",
        norm_topk_prob="expert_weights_norm",
        n_group="expert_group_count",
        topk_group="expert_group_used_count",
    )
    config |= {"rope_parameters": {"partial_rotary_factor": 1.0} | s.rope(), "use_qk_norm": s.has("attn_q_norm.weight")}
    return config | {"model_type": "glm4_moe"} | _routed(s, "n_routed_experts")


def _gpt_oss(s: Source) -> Json:
    rope = s.rope()
    config = s.taken(sliding_window="attention.sliding_window", intermediate_size="expert_feed_forward_length")
    config["rope_parameters"] = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope
    return config | {"model_type": "gpt_oss"} | _experts(s, "num_local_experts")


def _lfm2(s: Source) -> Json:
    return {
        "model_type": "lfm2",
        "layer_types": _kinds([not heads for heads in s.each("attention.head_count_kv")], "conv"),
        "norm_eps": s.keys["attention.layer_norm_rms_epsilon"],
        "rms_norm_eps": ...,
        "conv_L_cache": s.keys["shortconv.l_cache"],
        "conv_bias": s.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


# Each gives what differs from the usual keys. An ellipsis takes one of those out.
_ARCHITECTURES: dict[str, Callable[[Source], Json]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    **dict.fromkeys(("granite", "granitemoe"), _granite),
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _qwen2),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), _qwen3),
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen35),
    "smollm3": _smollm3,
}
