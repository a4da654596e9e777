"""Other servers' and routers' fields are accepted where they change nothing, and otherwise refused by name."""

import pytest

from tsllm.errors import RequestError
from tsllm.protocols.anthropic.schemas import MessagesRequest
from tsllm.protocols.http.fields import parse
from tsllm.protocols.openai.embeddings import EmbeddingRequest, RerankRequest
from tsllm.protocols.openai.responses.schemas import ResponsesRequest
from tsllm.protocols.openai.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeChatRequest

MESSAGES = [{"role": "user", "content": "Hi"}]
PLAIN = {
    ChatRequest: {"messages": MESSAGES},
    CompletionRequest: {"prompt": "Hi"},
    ResponsesRequest: {"input": "Hi"},
    MessagesRequest: {"messages": MESSAGES},
    EmbeddingRequest: {"input": "Hi"},
    RerankRequest: {"query": "Hi", "documents": ["Ho"]},
    TokenizeChatRequest: {"messages": MESSAGES},
    DetokenizeRequest: {"tokens": [1]},
}
GENERATING = (ChatRequest, CompletionRequest, ResponsesRequest, MessagesRequest)
OFF = (
    "no_stop_trim return_hidden_states return_routed_experts return_cached_tokens_details return_spec_tokens_details "
    "return_prompt_token_ids return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext "
    "return_sampling_mask return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask use_audio_in_video "
    "use_beam_search watermarking return_weight_versions return_token_offsets return_prompt_text "
    "return_tokens_as_token_ids enable_response_messages"
)
EMPTY = (
    "media_io_kwargs mm_processor_kwargs kv_transfer_params ec_transfer_params vllm_xargs custom_params "
    "images_config video_config context_window_fallback_dict"
)
# A field, a value that changes nothing, and one that would.
PAIRS = [
    *((name, False, True) for name in OFF.split()),
    *((name, {}, {"a": 1}) for name in EMPTY.split()),
    *((name, None, "a") for name in ("regex", "ebnf", "chat_template", "custom_logit_processor", "bootstrap_host")),
    ("separate_reasoning", True, False),
    ("include_reasoning", True, False),
    ("logprob_token_ids", [], [5]),
    ("stop_regex", [], "a+"),
    ("guardrails", [], ["pii"]),
    ("extra_key", "", "tenant"),
    ("lora_path", "", "pirate"),
    ("function_call", "none", {"name": "f"}),
    ("session_params", {"session_id": "s"}, {"id": "s", "offset": 3}),
    ("repetition_detection", {"max_pattern_size": 0}, {"max_pattern_size": 4, "min_count": 2}),
]
ANY_VALUE = {"rid": "r", "session_id": "s", "custom_labels": {"a": "b"}, "routed_dp_rank": 1, "stream_interval": 4}
ANY_VALUE |= {"mm_payload": "none", "betas": ["b"], "caching": True, "num_retries": 3, "routed_experts_start_len": 2}


def read(schema, **fields):
    return parse(schema, PLAIN[schema] | fields)


def refused(schema, **fields):
    with pytest.raises(RequestError) as caught:
        read(schema, **fields)
    assert (caught.value.status, caught.value.code) == (400, "unsupported_parameter")
    return caught.value.param


@pytest.mark.parametrize("schema", GENERATING)
def test_a_field_is_accepted_only_at_a_value_that_changes_nothing(schema):
    assert read(schema, **ANY_VALUE, **{name: neutral for name, neutral, _ in PAIRS}) == read(schema)
    assert [refused(schema, **{name: other}) for name, _, other in PAIRS] == [name for name, _, _ in PAIRS]


@pytest.mark.parametrize(
    ("schema", "field", "matters_with"),
    [
        (ChatRequest, {"stream_reasoning": False}, {"stream": True}),
        (ChatRequest, {"function_call": "none"}, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        (CompletionRequest, {"spaces_between_special_tokens": False}, {"skip_special_tokens": False}),
        (CompletionRequest, {"truncation_side": "right"}, {"truncate_prompt_tokens": 5}),
        (EmbeddingRequest, {"truncation_side": "left"}, {"truncate": True}),
    ],
)
def test_a_value_may_matter_only_beside_another_field(schema, field, matters_with):
    assert read(schema, **field) == read(schema)
    assert [refused(schema, **field, **matters_with)] == [*field]


@pytest.mark.parametrize(
    ("schema", "name", "neutral", "other"),
    [
        (ChatRequest, "add_special_tokens", False, True),
        (EmbeddingRequest, "add_special_tokens", True, False),
        (EmbeddingRequest, "embed_dtype", "float32", "float16"),
        (EmbeddingRequest, "endianness", "native", "big"),
        (EmbeddingRequest, "padding", "do_not_pad", "max_length"),
        (RerankRequest, "truncation_side", "right", "left"),
        (DetokenizeRequest, "skip_special_tokens", False, True),
    ],
)
def test_each_route_has_its_own_neutral_values(schema, name, neutral, other):
    assert read(schema, **{name: neutral}) == read(schema)
    assert refused(schema, **{name: other}) == name


def test_vllms_spellings_of_no_limit_and_of_options_that_leave_a_prompt_alone():
    assert read(RerankRequest, top_n=0, max_tokens_per_doc=0) == read(RerankRequest)
    assert read(TokenizeChatRequest, tool_choice="none", response_format={"type": "text"}) == read(TokenizeChatRequest)


def test_the_rule_holds_inside_objects():
    def fields(flag):
        return {
            "tools": [{"type": "function", "function": {"name": "f", "defer_loading": flag}, "defer_loading": False}],
            "stream_options": {"include_internal_content": flag},
            "structured_outputs": {"regex": "a", "disable_fallback": True, "disable_additional_properties": flag},
        }

    assert read(ChatRequest, **fields(False)) == read(ChatRequest, **fields(None))
    assert [refused(ChatRequest, **{name: value}) for name, value in fields(True).items()] == [
        "tools.0.function.defer_loading",
        "stream_options.include_internal_content",
        "structured_outputs.disable_additional_properties",
    ]
