"""Rebuilds a text model's config.json from GGUF metadata."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.gguf.rope import rope_parameters, trained_length
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.errors import ModelError, shown

Json = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"
# These keys do no harm where a family's function has not read them.
_HARMLESS = re.compile(
    r"""
    # The tensors say the same, and are checked.
      vocab_size | expert_(shared_)?feed_forward_length | expert_shared_count | leading_dense_block_count | ssm\..*
    | full_attention_interval | attention\.recurrent_layers
    # These are about images and sound. A text token has the same position on every axis.
    | n_deepstack_layers | deepstack_mapping | rope\.(dimension_sections|section_order) | (vision|audio|mm)\..*
    # These are for a reranker's head, and for YaRN, where the model has none.
    | classifier\.(pooling_type|activation) | rope\.scaling\.(original_context_length|yarn_.*)
    # Converters write these into files of families for which llama.cpp does not apply them.
    | tensor_data_layout | use_parallel_residual | attn_logit_softcapping | expert_weights_norm
    | attention\.(layer_norm_epsilon|sliding_window(_pattern)?) | rope\.(freq_base_swa|scaling\.(finetuned|alpha))
    """,
    re.VERBOSE,
)
# Only GLM has these. At 1 they describe the other families' routers.
_FACTORS = ("expert_group_count", "expert_group_used_count", "expert_weights_scale", "expert_gating_func")
_SIGMOID = 2  # as an expert_gating_func
_ROTATES_A_PART = ("glm4moe", "phi3", "qwen35", "qwen35moe")


@dataclass(frozen=True)
class Source:
    """`keys` are the metadata under the architecture's name, without that name."""

    keys: MetadataKeys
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

    def one(self, key: str) -> Any:
        """A value that may be given for each layer, and must be the same in all that have one."""
        values = set(filter(None, self.each(key)))
        if len(values) > 1:
            raise self.keys.refusal(key, "and tsllm needs it to be the same in every layer")
        return values.pop() if values else self.each(key)[0]

    def taken(self, **names: str) -> Json:
        """Those of these keys that the file has, under config.json's names."""
        return {name: self.one(key) for name, key in names.items() if key in self.keys}

    def layer_types(self, period: int) -> list[str]:
        """The last of every `period` layers has full attention, unless the file has a pattern of its own."""
        if not self.keys.get("attention.sliding_window"):
            return [_FULL] * self.layers
        if not isinstance(pattern := self.keys.get("attention.sliding_window_pattern", period), list):
            pattern = [not pattern or (i + 1) % pattern for i in range(self.layers)]
        return _kinds(pattern[: self.layers], _SLIDING)

    @property
    def head_dim(self) -> int:
        usual = self.keys["embedding_length"] // max(self.each("attention.head_count"))
        return int(self.keys.get("attention.key_length", usual))

    def rope(self) -> Json:
        options = rope_parameters(self.keys, self.tensors)
        if (rotated := self.keys.get("rope.dimension_count", self.head_dim)) != self.head_dim:
            options["partial_rotary_factor"] = rotated / self.head_dim
        return options


def config_of(architecture: str, source: Source) -> Json:
    if architecture not in _ARCHITECTURES:
        raise ModelError(
            f"The GGUF file is of the architecture {shown(architecture)}, and tsllm reads {', '.join(_ARCHITECTURES)}."
        )
    if not source.keys.get("attention.causal", True):
        raise source.keys.refusal(
            "attention.causal",
            "so it is of an embedding model that attends both ways. Build that from its original files",
        )
    if not 1 <= source.layers <= source.keys["block_count"] <= MAX_LAYERS:
        raise ModelError(f"The GGUF file's block_count gives it {source.layers} layers, not 1 to {MAX_LAYERS}.")
    if architecture not in _ROTATES_A_PART:
        source.keys.require("rope.dimension_count", source.head_dim)
    heads = source.one("attention.head_count")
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
        "tie_word_embeddings": "output.weight" not in source.tensors,
    }
    if "feed_forward_length" in source.keys:
        config["intermediate_size"] = source.each("feed_forward_length")[0]
    if source.has("attn_q.bias") or source.has("attn_qkv.bias"):
        config["attention_bias"] = True
    if source.has("ffn_up.bias"):
        config["mlp_bias"] = True
    config |= _ARCHITECTURES[architecture](source)
    if "rope_parameters" not in config:
        config["rope_parameters"] = source.rope()
    _check_the_rest(source, config)
    return {key: value for key, value in config.items() if value is not ...}


def _check_the_rest(s: Source, config: Json) -> None:
    s.keys.require("embedding_length_out", 0, config["hidden_size"])
    s.keys.require("attention.value_length", s.head_dim)
    for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
        s.keys.require(key, config["head_dim"])
    for key in _FACTORS if config["model_type"] != "glm4_moe" else ():
        s.keys.require(key, 0, 1)
    s.keys.check_unread(_HARMLESS)


def _experts(s: Source, count: str = "num_experts") -> Json:
    return s.taken(**{count: "expert_count"}, num_experts_per_tok="expert_used_count")


def _routed(s: Source, count: str = "num_experts") -> Json:
    return _experts(s, count) | s.taken(moe_intermediate_size="expert_feed_forward_length")


def _kinds(flags: list[Any], when_set: str) -> list[str]:
    return [when_set if flag else _FULL for flag in flags]


def _llama(s: Source) -> Json:
    if s.keys.get("expert_count"):
        return {"model_type": "mixtral"} | _experts(s, "num_local_experts")
    return {"model_type": "llama"}


def _mistral3(s: Source) -> Json:
    if not (beta := s.keys.get("attention.temperature_scale")):
        return {"model_type": "mistral", "sliding_window": None}
    more = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained_length(s.keys)}
    return {"model_type": "ministral3", "rope_parameters": more | s.rope()}


def _smollm3(s: Source) -> Json:
    rotates = s.keys.get("attention.rope_pattern")
    return {"model_type": "smollm3"} | ({"no_rope_layers": list(map(int, rotates))} if rotates else {})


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


def _gemma(s: Source, full: Json) -> Json:
    sliding = {"rope_type": "default", "rope_theta": s.keys.get("rope.freq_base_swa", 10_000.0)}
    return {
        "layer_types": s.layer_types(6),
        "sliding_window": s.keys.get("attention.sliding_window") or ...,
        "final_logit_softcapping": s.keys.get("final_logit_softcapping") or ...,
        "rope_parameters": {_FULL: full, _SLIDING: sliding},
    }


def _gemma3(s: Source) -> Json:
    """The file does not say how queries are scaled. Only the largest model, of 62 layers, differs from the rest."""
    scalar = s.keys["embedding_length"] // s.one("attention.head_count") if s.layers == 62 else s.head_dim
    return _gemma(s, s.rope()) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(s: Source) -> Json:
    share = float((s.tensors["rope_freqs.weight"].read_floats() == 1).mean())  # the others are all but infinite
    s.keys.require("rope.scaling.type", "none", "linear")
    config = _gemma(s, rope_parameters(s.keys, {}) | {"rope_type": "proportional", "partial_rotary_factor": share})
    sizes, kv_heads = s.each("feed_forward_length"), s.each("attention.head_count_kv")
    full, sliding = (config["layer_types"].index(kind) for kind in (_FULL, _SLIDING))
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
    if (rope := s.rope())["rope_type"] not in ("default", "longrope"):  # which are all that transformers' Phi-3 has
        raise ModelError(f"The GGUF file's RoPE scaling is of the type {rope['rope_type']}, which Phi-3 cannot have.")
    trained = trained_length(s.keys)
    window = s.keys.get("attention.sliding_window") or None
    config = {"original_max_position_embeddings": trained, "rope_parameters": rope, "sliding_window": window}
    return config | {"model_type": "phi3"}


def _olmo2(s: Source) -> Json:
    if not s.keys.get("attention.sliding_window"):
        return {"model_type": "olmo2"}
    theta = s.keys.get("rope.freq_base_swa", s.rope()["rope_theta"])
    ropes = {_FULL: s.rope(), _SLIDING: {"rope_type": "default", "rope_theta": theta}}
    config = {"model_type": "olmo3", "layer_types": s.layer_types(4), "rope_parameters": ropes}
    return config | s.taken(sliding_window="attention.sliding_window")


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
    return config | {"model_type": "glm4_moe"} | _routed(s, "n_routed_experts")


def _gpt_oss(s: Source) -> Json:
    rope = s.rope()
    s.keys.require("rope.freq_base_swa", rope["rope_theta"])
    config = s.taken(sliding_window="attention.sliding_window", intermediate_size="expert_feed_forward_length")
    config["layer_types"] = s.layer_types(2)
    config["rope_parameters"] = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope
    return config | {"model_type": "gpt_oss"} | _experts(s, "num_local_experts")


def _lfm2(s: Source) -> Json:
    s.keys.require("attention.sliding_window", 0)
    return {
        "model_type": "lfm2",
        "layer_types": _kinds([not heads for heads in s.each("attention.head_count_kv")], "conv"),
        "norm_eps": s.keys["attention.layer_norm_rms_epsilon"],
        "rms_norm_eps": ...,
        "conv_L_cache": s.keys["shortconv.l_cache"],
        "conv_bias": s.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


# Each function returns the keys that differ from the usual ones. A value of `...` removes a key.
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
