"""Routes a request to its protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tsllm.errors import RequestError, shown
from tsllm.protocols.body import Call, read_body
from tsllm.protocols.chat import chat, chat_writers
from tsllm.protocols.completions import complete, completion_writers
from tsllm.protocols.conversation import render
from tsllm.protocols.envelopes import BatchItem, open_envelope
from tsllm.protocols.openai_reply import Json, whole_choice
from tsllm.protocols.reply import TEXT, Reply
from tsllm.protocols.schemas import (
    ChatRequest,
    CompletionRequest,
    Conversation,
    DetokenizeRequest,
    TokenizeRequest,
    parse,
)
from tsllm.protocols.served import DEFAULT_MAX_TOKENS, Served

MAX_DETOKENIZED = 1 << 18


def _tokenize(served: Served, body: Json) -> Reply:
    if body.get("messages") is not None:
        ids = served.input_processor.encode(render(served, parse(Conversation, body)), add_special_tokens=False)
    else:
        request = parse(TokenizeRequest, body)
        ids = served.input_processor.encode(request.prompt, add_special_tokens=request.add_special_tokens)
    return Reply.of({"count": len(ids), "max_model_len": served.input_processor.max_model_len, "tokens": ids})


def _detokenize(served: Served, body: Json) -> Reply:
    tokens = parse(DetokenizeRequest, body).tokens
    if len(tokens) > MAX_DETOKENIZED:
        raise RequestError(f"tokens has {len(tokens)} ids, and the limit is {MAX_DETOKENIZED}.", "tokens")
    served.input_processor.check_token_ids("tokens", tokens)
    return Reply.of({"prompt": served.tokenizer.decode(tokens)})


_ROUTES: dict[str, Callable[[Served, Json], Reply]] = {
    "v1/completions": complete,
    "v1/chat/completions": chat,
    **dict.fromkeys(("v1/tokenize", "tokenize"), _tokenize),
    **dict.fromkeys(("v1/detokenize", "detokenize"), _detokenize),
}


class Service(ABC):
    """OpenAI's routes, and at the model's own URL whatever a subclass predicts. Safe to share between threads."""

    output_name: str  # of the tensor in a KServe v2 reply

    def __init__(self, served: Served) -> None:
        self.served = served

    def open(self, call: Call) -> Reply:
        """Check a request and prepare its generations, or raise RequestError."""
        route, served = call.route.strip("/"), self.served
        if route in ("v1/models", f"v1/models/{served.name}"):
            card = {"id": served.name, "object": "model", "created": served.created, "owned_by": "tsllm"}
            card |= {"max_model_len": served.input_processor.max_model_len, "output_name": self.output_name}
            return Reply.of({"object": "list", "data": [card]} if route == "v1/models" else card)
        if route and route not in _ROUTES:
            routes = ", ".join(name for name in ("v1/models", *_ROUTES) if name.startswith("v1/"))
            raise RequestError(f"There is no route {shown(route)}. The routes are {routes}.", status=404)
        body = read_body(call)
        if isinstance(body, str):
            return self.predict_text(body)
        if route:
            return _ROUTES[route](served, body)
        return open_envelope(self, body, call) or self.predict_json(body)

    @abstractmethod
    def predict_text(self, text: str) -> Reply: ...

    @abstractmethod
    def predict_json(self, body: Json) -> Reply: ...

    @abstractmethod
    def job(self, item: Any, options: Json) -> BatchItem:
        """One item of a KServe, Vertex AI or SageMaker batch."""


class TextService(Service):
    output_name = "text_output"

    def predict_text(self, text: str) -> Reply:
        job = self.job(text, {})
        return Reply(job.choices, lambda: job.result().encode(errors="replace"), TEXT)

    def predict_json(self, body: Json) -> Reply:
        if body.get("messages") is not None:
            return chat(self.served, body, DEFAULT_MAX_TOKENS)
        if body.get("prompt") is None:
            raise RequestError(
                "A JSON request needs prompt or messages (or, for KServe, instances or inputs).", "prompt"
            )
        return complete(self.served, body, DEFAULT_MAX_TOKENS)

    def job(self, item: Any, options: Json) -> BatchItem:
        body = options | (item if isinstance(item, dict) else {"prompt": item})
        for name in ("stream", "logprobs", "tools"):
            if body.get(name):
                raise RequestError(
                    f"{name} is not supported where a prediction is one text; use OpenAI's routes.", name
                )
        # Outside OpenAI's API, a model that does not ask for sampling is greedy, as in transformers.
        asks = self.served.input_processor.defaults.samples or any(
            body.get(k) is not None for k in ("top_p", "top_k", "seed")
        )
        if body.get("temperature") is None and not asks:
            body["temperature"] = 0
        writers: list[Any]
        if body.get("messages") is not None:
            writers = chat_writers(self.served, parse(ChatRequest, body), DEFAULT_MAX_TOKENS)
        else:
            writers = completion_writers(self.served, parse(CompletionRequest, body), DEFAULT_MAX_TOKENS)
        if len(writers) > 1:
            raise RequestError("An item has one prompt and one choice. Send more items instead.", "n")

        def text() -> str:
            joined = whole_choice(writers[0])
            return str(joined["message"]["content"] if "message" in joined else joined["text"])

        return BatchItem([writers[0].choice], text)
