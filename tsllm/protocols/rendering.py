"""vLLM's render routes, which give the token ids of a request's prompt and generate nothing.

vllm-router calls them on each server, to find the one that has the prompt's prefix in its cache.
"""

from tsllm.protocols.anthropic import reader as messages
from tsllm.protocols.anthropic.schemas import MessagesRequest
from tsllm.protocols.chat.conversation import prompt_ids
from tsllm.protocols.http.fields import Json, parse, spelled
from tsllm.protocols.http.limits import check_reply_bytes
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.completions import OPENAI_MAX_TOKENS, encoded_prompts
from tsllm.protocols.openai.responses import reader as responses
from tsllm.protocols.openai.schemas import ChatRequest, CompletionRequest
from tsllm.protocols.served import Served

_BYTES_PER_ID = 8


def render_chat(served: Served, body: Json) -> Reply:
    request = parse(ChatRequest, body)
    ids = served.truncated(prompt_ids(served, request), request, served.sampling_params(request).max_tokens)
    return Reply.of({"model": served.name, "token_ids": ids})


def render_response(served: Served, body: Json) -> Reply:
    _, chat, _ = responses.read_request(body, takes_images=served.chat_format.image_markup is not None)
    with spelled(responses.SPELLINGS):
        return render_chat(served, chat)


def render_message(served: Served, body: Json) -> Reply:
    chat = messages.read_request(parse(MessagesRequest, body), served.chat_format)
    with spelled(messages.SPELLINGS):
        return render_chat(served, chat)


def render_completion(served: Served, body: Json) -> Reply:
    """A list, with an entry for each prompt."""
    request = parse(CompletionRequest, body)
    max_tokens = served.sampling_params(request).max_tokens
    rendered, num_tokens = [], 0
    for ids in encoded_prompts(served, request, OPENAI_MAX_TOKENS if max_tokens is None else max_tokens):
        num_tokens += len(ids)
        check_reply_bytes(num_tokens * _BYTES_PER_ID)
        rendered.append({"model": served.name, "token_ids": ids})
    return Reply.of(rendered)
