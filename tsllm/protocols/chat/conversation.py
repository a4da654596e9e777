"""Renders OpenAI's messages and tools into a prompt."""

from tsllm.errors import RequestError, shown
from tsllm.protocols.http.fields import Json, required
from tsllm.protocols.openai.schemas import ChatMessage, ContentPart, Conversation
from tsllm.protocols.served import Served
from tsllm.text.templates.chat_format import ChatPrompt
from tsllm.text.templates.chat_template import Message
from tsllm.text.templates.images import ImagePart, with_placeholders
from tsllm.text.templates.normalization import with_instruction, with_object_arguments

# The renderer's own arguments, which a request must not replace.
_RESERVED = frozenset(
    {"messages", "conversations", "tools", "documents", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def render(served: Served, request: Conversation) -> ChatPrompt:
    if reserved := _RESERVED & request.chat_template_kwargs.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
    images: list[ImagePart] = []
    messages = [_message(message, images, f"messages.{i}") for i, message in enumerate(request.messages)]
    served.model.check_images(images)
    messages = served.hooks.messages(messages)
    if instruction := _VERBOSITY.get(request.verbosity):
        messages = with_instruction(messages, instruction)
    opens_reply = request.add_generation_prompt
    return served.chat_format.prompt(
        messages,
        [tool.model_dump(exclude_none=True) for tool in request.tools],
        effort=request.reasoning_effort,
        add_generation_prompt=not request.continue_final_message if opens_reply is None else opens_reply,
        continue_final_message=request.continue_final_message,
        variables=request.chat_template_kwargs,
        images=images,
    )


def prompt_ids(served: Served, request: Conversation) -> list[int]:
    return served.model.encode_chat(render(served, request), only_ids=True)


def unsupported_part(kind: str, param: str) -> RequestError:
    return RequestError(
        f"{param} has a part of type {shown(kind)} with no text; only text and images are supported.", param
    )


def image_part(url: object) -> Json:
    return {"type": "image_url", "image_url": url}


def plain_parts(content: list[ContentPart], param: str) -> list[Json]:
    """The parts of either of OpenAI's APIs, as text and image parts of a chat."""
    parts = []
    for index, part in enumerate(content):
        if part.type in ("image_url", "input_image"):
            url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
            parts.append(image_part(required(url, f"{param}.{index}.image_url")))
        elif (text := part.refusal if part.type == "refusal" else part.text) is not None:
            parts.append({"type": "text", "text": text})
        else:
            raise unsupported_part(part.type, param)
    return parts


def _message(message: ChatMessage, images: list[ImagePart], param: str) -> Message:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{param}.content is required.", f"{param}.content")
    if message.function_call is not None:
        raise RequestError(f"{param}.function_call is not supported. Use tool_calls.", f"{param}.function_call")
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = with_placeholders(plain_parts(content, f"{param}.content"), images, f"{param}.content")
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [with_object_arguments(call.model_dump()) for call in message.tool_calls],
    }
    return {"role": message.role, "content": content, **{key: value for key, value in optional.items() if value}}
