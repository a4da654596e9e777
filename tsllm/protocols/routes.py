"""The one table of routes. The handler serves each under a model's URL, and the gateway at its root too."""

from collections.abc import Callable
from typing import NamedTuple

from tsllm.engine.scores import CLASSIFYING_TASKS, SCORING_TASKS
from tsllm.protocols.anthropic import count_tokens, create_message
from tsllm.protocols.anthropic.schemas import MessagesRequest
from tsllm.protocols.http.errors import ANTHROPIC, KSERVE_V2, OPENAI, RESPONSES, ErrorForm
from tsllm.protocols.http.fields import Json, Object
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.chat_completions import chat
from tsllm.protocols.openai.completions import complete
from tsllm.protocols.openai.embeddings import EmbeddingRequest, RerankRequest, create_embeddings, rerank, rerank_v2
from tsllm.protocols.openai.responses import create_response
from tsllm.protocols.openai.responses.schemas import ResponsesRequest
from tsllm.protocols.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
)
from tsllm.protocols.openai.scoring import (
    ChatClassificationRequest,
    ClassificationRequest,
    ScoreRequest,
    classify,
    create_scores,
)
from tsllm.protocols.openai.tokenization import detokenize, tokenize, tokenizer_info
from tsllm.protocols.rendering import render_chat, render_completion, render_message, render_response
from tsllm.protocols.served import Served


class Route(NamedTuple):
    open: Callable[[Served, Json], Reply]
    summary: str  # for /openapi.json, as are the forms of its body
    bodies: tuple[type[Object], ...]
    errors: ErrorForm = OPENAI
    method: str = "POST"  # a GET has no body
    tasks: tuple[str, ...] = ("generate",)  # of the models that have it, the most fitting first; empty for all


_RERANK = Route(rerank, "Rank documents by a query", (RerankRequest,), tasks=("rerank",))
_CLASSIFY = Route(
    classify, "vLLM's Classify", (ClassificationRequest, ChatClassificationRequest), tasks=CLASSIFYING_TASKS
)
_SCORE = Route(create_scores, "vLLM's Score, for pairs of texts", (ScoreRequest,), tasks=SCORING_TASKS)
_TOKENIZE = Route(tokenize, "Tokenize a text or a chat", (TokenizeRequest, TokenizeChatRequest), tasks=())
_DETOKENIZE = Route(detokenize, "Turn token ids into text", (DetokenizeRequest,), tasks=())
_TOKENIZER_INFO = Route(tokenizer_info, "The special tokens and the chat template", (), method="GET", tasks=())
ROUTES = {
    "v1/chat/completions": Route(chat, "OpenAI's Chat Completions", (ChatRequest,)),
    "v1/completions": Route(complete, "OpenAI's Completions", (CompletionRequest,)),
    "v1/responses": Route(create_response, "OpenAI's Responses", (ResponsesRequest,), RESPONSES),
    "v1/messages": Route(create_message, "Anthropic's Messages", (MessagesRequest,), ANTHROPIC),
    "v1/messages/count_tokens": Route(count_tokens, "Count a message's tokens", (MessagesRequest,), ANTHROPIC),
    "v1/chat/completions/render": Route(render_chat, "The token ids of a chat's prompt", (ChatRequest,)),
    "v1/completions/render": Route(render_completion, "The token ids of a completion's prompts", (CompletionRequest,)),
    "v1/responses/render": Route(render_response, "The token ids of a response's prompt", (ResponsesRequest,)),
    "v1/messages/render": Route(render_message, "The token ids of a message's prompt", (MessagesRequest,), ANTHROPIC),
    "v1/embeddings": Route(create_embeddings, "OpenAI's Embeddings", (EmbeddingRequest,), tasks=("embed",)),
    **dict.fromkeys(("v1/rerank", "rerank"), _RERANK),
    "v2/rerank": _RERANK._replace(open=rerank_v2),
    **dict.fromkeys(("v1/classify", "classify"), _CLASSIFY),
    **dict.fromkeys(("v1/score", "score"), _SCORE),
    **dict.fromkeys(("v1/tokenize", "tokenize"), _TOKENIZE),
    **dict.fromkeys(("v1/detokenize", "detokenize"), _DETOKENIZE),
    **dict.fromkeys(("v1/tokenizer_info", "tokenizer_info"), _TOKENIZER_INFO),
}

# Under a model's URL on stock TorchServe: how many other requests its worker has. `tsllm swap` waits for none.
LOAD_ROUTE = "load"


def route_name(path: str) -> str:
    """A path without the doubled and trailing slashes that come of joining a base URL to it."""
    return "/".join(filter(None, path.split("/")))


def error_form(path: str) -> ErrorForm:
    route = ROUTES.get(name := route_name(path))
    return route.errors if route else KSERVE_V2 if name.partition("/")[0] == "v2" else OPENAI
