"""The fields of OpenAI's requests, with vLLM's extensions. SamplingParams checks the numbers' ranges."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tsllm.protocols.http.fields import Items, Json, Object, OpenObject
from tsllm.sampling.params import MAX_LOGPROBS
from tsllm.text.templates.effort import Effort

MAX_N = 128
MAX_TOOLS = 2048
MAX_MESSAGES = 16384

Verbosity = Literal["low", "medium", "high"]


class StreamOptions(Object):
    without_effect = ("include_obfuscation",)  # padding against traffic analysis; the text is the same without
    neutral = {"include_internal_content": (False,)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    without_effect = ("name", "description", "type")  # labels; only the schema constrains the reply
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Object):
    # There is one grammar engine, and its JSON has fixed whitespace, which either value allows.
    without_effect = ("disable_fallback", "disable_any_whitespace")
    neutral = {"disable_additional_properties": (False,)}
    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None


class SamplingRequest(Object):
    """The options that every API takes, beside its own."""

    neutral = {"truncation_side": ("left",)}
    min_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,12}$")], float] = {}
    bad_words: Items[str] = []
    allowed_token_ids: Items[int] | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    cache_salt: str = ""
    priority: int = 0
    stream: bool = False

    def sampling_fields(self) -> Json:
        return self.model_dump(include=set(SamplingRequest.model_fields), exclude_unset=True)


class GeneratingRequest(SamplingRequest):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | Items[str] = []
    n: int = Field(default=1, ge=1, le=MAX_N)
    best_of: int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[Items[str], Field(min_length=1)] | None = None
    guided_grammar: str | None = None


class CompletionRequest(GeneratingRequest):
    prompt: str | list[Any]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class CalledFunction(OpenObject):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastToolCall(OpenObject):
    id: str = ""
    function: CalledFunction


class ContentPart(OpenObject):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None


def _refused(advice: str) -> AfterValidator:
    """Refuse a message field of another API that would change the reply. Other unknown message fields are ignored."""

    def check(value: Any) -> None:
        if value:
            raise ValueError(advice)

    return AfterValidator(check)


class ChatMessage(OpenObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    tool_calls: Items[PastToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    function_call: Any = None
    images: Annotated[Any, _refused("images go in content, as image_url parts")] = None
    audio: Annotated[Any, _refused("a message takes text and images")] = None
    tools: Annotated[Any, _refused("tools go beside messages")] = None
    prefix: Annotated[Any, _refused("a message is continued by continue_final_message")] = None
    partial: Annotated[Any, _refused("a message is continued by continue_final_message")] = None


class Function(Object):
    neutral = {"defer_loading": (False,)}
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Object):
    neutral = {"defer_loading": (False,)}
    type: Literal["function"]
    function: Function


class AllowedTools(Object):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class ToolChoice(Object):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Conversation(Object):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field(default=[], max_length=MAX_TOOLS)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"


class ChatRequest(GeneratingRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = Field(default=None, ge=0)


class TokenizeChatRequest(Conversation):
    without_effect = ("tool_choice", "response_format")  # they constrain the reply, and leave the prompt as it is


class TokenizeRequest(Object):
    without_effect = ("add_generation_prompt",)  # which is for messages
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Object):
    neutral = {"skip_special_tokens": (False,)}
    tokens: Items[int]


class ClassifyRequest(Object):
    policy: str | None = None
    content: str | list[Any]
