"""The one table of routes. The handler serves each under a model's URL, and the gateway at its root too."""

from collections.abc import Callable
from typing import NamedTuple

from tsllm.protocols.anthropic import count_tokens, create_message
from tsllm.protocols.http.errors import ANTHROPIC, KSERVE_V2, OPENAI, RESPONSES, ErrorForm
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai import tokenization
from tsllm.protocols.openai.chat_completions import chat
from tsllm.protocols.openai.completions import complete
from tsllm.protocols.openai.embeddings import create_embeddings, rerank, rerank_v2
from tsllm.protocols.openai.responses import create_response
from tsllm.protocols.served import Served


class Route(NamedTuple):
    open: Callable[[Served, Json], Reply]
    errors: ErrorForm = OPENAI
    method: str = "POST"  # a GET has no body
    task: str | None = "generate"  # of the models that have it; None for all


ROUTES = {
    "v1/chat/completions": Route(chat),
    "v1/completions": Route(complete),
    "v1/responses": Route(create_response, RESPONSES),
    "v1/messages": Route(create_message, ANTHROPIC),
    "v1/messages/count_tokens": Route(count_tokens, ANTHROPIC),
    "v1/embeddings": Route(create_embeddings, task="embed"),
    **dict.fromkeys(("v1/rerank", "rerank"), Route(rerank, task="rerank")),
    "v2/rerank": Route(rerank_v2, task="rerank"),
    **dict.fromkeys(("v1/tokenize", "tokenize"), Route(tokenization.tokenize, task=None)),
    **dict.fromkeys(("v1/detokenize", "detokenize"), Route(tokenization.detokenize, task=None)),
    **dict.fromkeys(
        ("v1/tokenizer_info", "tokenizer_info"), Route(tokenization.tokenizer_info, method="GET", task=None)
    ),
}

# Under a model's URL on stock TorchServe: how many other requests its worker has. `tsllm swap` waits for none.
LOAD_ROUTE = "load"


def route_name(path: str) -> str:
    """A path without the doubled and trailing slashes that come of joining a base URL to it."""
    return "/".join(filter(None, path.split("/")))


def error_form(path: str) -> ErrorForm:
    route = ROUTES.get(name := route_name(path))
    return route.errors if route else KSERVE_V2 if name.partition("/")[0] == "v2" else OPENAI
