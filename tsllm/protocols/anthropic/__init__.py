"""Anthropic's v1/messages."""

from tsllm.protocols.anthropic.reader import SPELLINGS, read_request
from tsllm.protocols.anthropic.schemas import MessagesRequest
from tsllm.protocols.anthropic.writer import MessageWriter
from tsllm.protocols.chat.conversation import prompt_ids
from tsllm.protocols.chat.plan import start_turns
from tsllm.protocols.http.fields import Json, parse, required, spelled
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.schemas import ChatRequest
from tsllm.protocols.served import Served


def create_message(served: Served, body: Json) -> Reply:
    """As in Anthropic's API, a max_tokens beyond the context is cut to fit. Claude Code always sends 32,000."""
    request = parse(MessagesRequest, body)
    max_tokens = required(request.max_tokens, "max_tokens")
    chat = read_request(request, served.chat_format) | ({"max_tokens": 0} if max_tokens == 0 else {})
    with spelled(SPELLINGS):
        (turn,) = start_turns(served, parse(ChatRequest, chat), max_tokens)
    return MessageWriter(turn, served.name, request).reply(stream=request.stream)


def count_tokens(served: Served, body: Json) -> Reply:
    chat = read_request(parse(MessagesRequest, body), served.chat_format)
    with spelled(SPELLINGS):
        return Reply.of({"input_tokens": len(prompt_ids(served, parse(ChatRequest, chat)))})
