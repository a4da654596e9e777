"""The fields of OpenAI's requests, with vLLM's extensions. SamplingParams checks the numbers' ranges."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tsllm.errors import RequestError, shown
from tsllm.sampling.params import MAX_LOGPROBS, SamplingParams

MAX_N = 128
MAX_SEQUENCES = 1024  # in one request: prompts times n, or contents times labels
MAX_TOOLS = 128
MAX_MESSAGES = 4096

# These say who is asking, or how to bill, store or hurry; none changes the result.
_WITHOUT_EFFECT = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)
# Not implemented, and so accepted only at the value that asks for nothing.
_NEUTRAL = {"suffix": "", "use_beam_search": False, "length_penalty": 1, "modalities": ["text"], "verbosity": "medium"}


class _Object(BaseModel):
    """Null is the same as absent, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class _OpenObject(_Object):
    """For what clients copy from replies, with fields of their own."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: Literal[False] = False
    include_obfuscation: bool = False  # padding against traffic analysis; the text is the same without


class JsonSchema(_OpenObject):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(_Object):
    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None


class GeneratingRequest(_Object):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,12}$")], float] = {}
    n: int = Field(default=1, ge=1, le=MAX_N)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1)] | None = None

    def sampling_params(self, **more: Any) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported, unless it equals n.", "best_of")
        options = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**options | more)


_SAMPLING_FIELDS = GeneratingRequest.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()


class CompletionRequest(GeneratingRequest):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class CalledFunction(_OpenObject):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastToolCall(_OpenObject):
    id: str = ""
    function: CalledFunction


class ContentPart(_OpenObject):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(_OpenObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(_Object):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class AllowedTools(_Object):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(_Object):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Conversation(_Object):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatRequest(GeneratingRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True


class TokenizeRequest(_Object):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(_Object):
    tokens: list[int]


class ClassifyRequest(_Object):
    policy: str | None = None
    content: str | list[Any]


Request = TypeVar("Request", bound=_Object)


def parse(schema: type[Request], body: dict[str, Any]) -> Request:
    asked = {k: v for k, v in body.items() if k not in _WITHOUT_EFFECT and not (k in _NEUTRAL and v == _NEUTRAL[k])}
    try:
        return schema.model_validate(asked)
    except ValidationError as invalid:
        # Of a union's branches, the one that got furthest is the one that was meant.
        error = max(invalid.errors(include_url=False)[:100], key=lambda error: len(error["loc"]))
    steps = [str(step)[:64] for step in error["loc"] if not _names_a_type(step)]
    param = ".".join(steps)
    if error["type"] == "extra_forbidden":
        raise RequestError(f"The option {shown(param)} is not supported.", param, code="unsupported_parameter")
    if error["type"] == "missing":
        raise RequestError(f"{param} is required.", param)
    raise RequestError(f"{param}: {error['msg']}, not {shown(error['input'])}.", param)


def _names_a_type(step: int | str) -> bool:
    return isinstance(step, str) and (step in ("str", "ToolChoice") or "[" in step)
