"""OpenAI's messages and tools to a prompt."""

from tsllm.errors import RequestError, shown
from tsllm.protocols.schemas import ChatMessage, Conversation
from tsllm.protocols.served import Served
from tsllm.text.chat_format import ChatPrompt
from tsllm.text.chat_template import Message
from tsllm.text.fitting import with_instruction, with_object_arguments

# The renderer's own arguments, which a request must not replace.
_RESERVED = frozenset(
    {"messages", "conversations", "tools", "documents", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def render(served: Served, request: Conversation) -> ChatPrompt:
    if reserved := _RESERVED & request.chat_template_kwargs.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
    if request.continue_final_message and request.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt exclude each other.")
    messages = served.hooks.messages([_message(message, f"messages.{i}") for i, message in enumerate(request.messages)])
    if instruction := _VERBOSITY.get(request.verbosity):
        messages = with_instruction(messages, instruction)
    return served.chat_format.prompt(
        messages,
        [tool.model_dump(exclude_none=True) for tool in request.tools],
        effort=request.reasoning_effort,
        add_generation_prompt=request.add_generation_prompt is not False and not request.continue_final_message,
        continue_final_message=request.continue_final_message,
        variables=request.chat_template_kwargs,
    )


def prompt_ids(served: Served, request: Conversation) -> list[int]:
    return served.input_processor.encode(render(served, request).text, add_special_tokens=False)


def only_text(kind: str, param: str) -> RequestError:
    return RequestError(f"{param} has a part of type {shown(kind)} with no text; only text is supported.", param)


def _message(message: ChatMessage, param: str) -> Message:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{param}.content is required.", f"{param}.content")
    if message.function_call is not None:
        raise RequestError(f"{param}.function_call is not supported. Use tool_calls.", f"{param}.function_call")
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        texts = [{"text": part.text, "refusal": part.refusal}.get(part.type) for part in content]
        if None in texts:
            raise only_text(content[texts.index(None)].type, f"{param}.content")
        content = "\n".join(text for text in texts if text is not None)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [with_object_arguments(call.model_dump()) for call in message.tool_calls],
    }
    return {"role": message.role, "content": content, **{key: value for key, value in optional.items() if value}}
