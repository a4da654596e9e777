"""OpenAI's v1/responses, with no state: each request brings its whole conversation."""

from tsllm.errors import RequestError
from tsllm.protocols.chat.plan import start_turns
from tsllm.protocols.http.fields import Json, parse, spelled
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.responses.reader import SPELLINGS, read_request
from tsllm.protocols.openai.responses.writer import ResponseWriter, failed_stream
from tsllm.protocols.openai.schemas import ChatRequest
from tsllm.protocols.served import Served


def create_response(served: Served, body: Json) -> Reply:
    request, chat, tools = read_request(body, takes_images=served.chat_format.image_markup is not None)
    try:
        with spelled(SPELLINGS):
            (turn,) = start_turns(served, parse(ChatRequest, chat))
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
        if request.truncation == "auto":  # only now would it matter
            error = RequestError(f'{error} truncation "auto" is not supported.', "truncation", code=error.code)
        if not request.stream:
            raise error from None
        return failed_stream(served.name, body, error)
    return ResponseWriter(turn, served.name, body, tools).reply(stream=request.stream)
