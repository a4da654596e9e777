"""The request fields of other servers and routers that tsllm does not implement, and when they change nothing.

They come from the schemas of OpenAI, Anthropic, vLLM, SGLang, vllm-router, LiteLLM's proxy, TGI and llama.cpp. A field
that is not listed here is accepted only as null.
"""

from collections.abc import Callable, Mapping
from typing import Any

_WITHOUT_EFFECT = frozenset(
    # Who calls, and the names of the request and its session
    {"model", "user", "metadata", "client_metadata", "safety_identifier", "request_id", "user_profile_id"}
    | {"workspace_id", "rid", "session_id", "custom_labels"}
    | {"litellm_metadata", "litellm_call_id", "litellm_trace_id", "litellm_session_id"}
    # Billing, storage, caching, placement and retries
    | {"store", "storage_routing", "service_tier", "speed", "inference_geo", "prediction", "routed_dp_rank"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "keep_alive", "caching"}
    | {"num_retries", "max_retries"}
    # The protocol's version, and how a stream is cut into chunks
    | {"diagnostics", "anthropic_version", "anthropic_beta", "betas", "stream_interval"}
    # The form of an output that no reply here has
    | {"mm_payload", "return_mm_kwargs", "routed_experts_prompt_start", "routed_experts_start_len"}
    | {"sampling_logprobs_mode", "return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"}
)

# Each with the value that says what tsllm does anyway.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("use_beam_search", "early_stopping", "watermark", "watermarking", "background", "echo"), False),
    **dict.fromkeys(("decoder_input_details", "add_special_tokens", "stream", "details", "logprobs"), False),
    **dict.fromkeys(("no_stop_trim", "continue_final_message", "use_audio_in_video", "drop_params"), False),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_token_strs"), False),
    **dict.fromkeys(("return_token_offsets", "return_prompt_text", "return_prompt_token_ids"), False),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_weight_versions"), False),
    **dict.fromkeys(("return_cached_tokens_details", "return_spec_tokens_details", "return_meta_info"), False),
    **dict.fromkeys(("return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_sampling_mask"), False),
    **dict.fromkeys(("return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"), False),
    "enable_response_messages": False,
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    "spaces_between_special_tokens": True,
    **dict.fromkeys(("length_penalty", "num_beams", "n"), 1),
    **dict.fromkeys(("top_logprobs", "top_n_tokens"), 0),
    **dict.fromkeys(("suffix", "extra_key", "lora_path"), ""),
    **{name: [] for name in ("functions", "documents", "mcp_servers", "context_management", "logprob_token_ids")},
    **{name: [] for name in ("stop_regex", "previous_input_messages", "guardrails", "fallbacks")},
    **{name: {} for name in ("media_io_kwargs", "mm_processor_kwargs", "kv_transfer_params", "ec_transfer_params")},
    **{name: {} for name in ("vllm_xargs", "custom_params", "images_config", "video_config", "doc_split_options")},
    **{name: {} for name in ("chat_template_kwargs", "context_window_fallback_dict", "extra_headers", "extra_body")},
    "modalities": ["text"],
    "verbosity": "medium",
    "function_call": "auto",  # of no functions
}

# Further values that change nothing, given the value and the whole request.
_NEUTRAL_IF: dict[str, Callable[[Any, Mapping[str, Any]], bool]] = {
    "function_call": lambda value, body: value == "none" and not body.get("tools"),
    "repetition_detection": lambda value, body: isinstance(value, dict) and not value.get("max_pattern_size"),
    # vllm-router routes by this key. SGLang's other keys continue a prompt that the server has kept.
    "session_params": lambda value, body: isinstance(value, dict) and value.keys() <= {"session_id"},
    "spaces_between_special_tokens": lambda value, body: (
        value is False and body.get("skip_special_tokens") is not False
    ),
    "stream_reasoning": lambda value, body: value is False and not body.get("stream"),
    "truncation_side": lambda value, body: value in ("left", "right") and not _may_truncate(body),
}


def changes_nothing(name: str, body: Mapping[str, Any]) -> bool:
    """Whether a request's field, which its route does not implement, can be left out."""
    if name in _WITHOUT_EFFECT or _NEUTRAL.get(name) == body[name]:
        return True
    return name in _NEUTRAL_IF and _NEUTRAL_IF[name](body[name], body)


def _may_truncate(body: Mapping[str, Any]) -> bool:
    """The rerank routes may cut a document without being asked."""
    return any(body.get(name) for name in ("truncate_prompt_tokens", "truncate", "documents")) or (
        body.get("truncation") is True or bool(body.get("max_tokens_per_doc") or body.get("max_tokens_per_query"))
    )
