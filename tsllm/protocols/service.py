"""Routes a request to its protocol."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

from tsllm.errors import RequestError, SettingsError, shown
from tsllm.protocols.http.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, Call, read_body
from tsllm.protocols.http.errors import error_object
from tsllm.protocols.http.fields import Json, parse, unsupported
from tsllm.protocols.http.reply import TEXT, Reply
from tsllm.protocols.openai.chat_completions import ChatWriter, chat, chat_writers
from tsllm.protocols.openai.completions import complete, completion_writers
from tsllm.protocols.openai.schemas import ChatRequest, CompletionRequest
from tsllm.protocols.openai.writer import whole_choice
from tsllm.protocols.predict import tgi
from tsllm.protocols.predict.envelopes import BatchItem, open_envelope
from tsllm.protocols.routes import ROUTES, route_name
from tsllm.protocols.served import DEFAULT_MAX_TOKENS, Served


class Service(ABC):
    """The table of routes, and at the model's own URL whatever a subclass predicts. Safe to share between threads."""

    output_name: str  # of the tensor in a KServe v2 reply
    output_type = "BYTES"
    own_keys: tuple[str, ...] = ()  # of its JSON, which a body without a content type is known by

    def __init__(self, served: Served) -> None:
        self.served, inputs = served, served.input_processor
        if served.name in inputs.loras:
            raise SettingsError(f"The model and one of its adapters are both named {served.name}.")
        self.card: Json = {"id": served.name, "object": "model", "created": served.created, "owned_by": "tsllm"}
        self.card |= {
            "max_model_len": inputs.max_model_len,
            "output_name": self.output_name,
            "output_type": self.output_type,
        }
        self.card |= {
            "task": inputs.task,
            "max_images": served.settings.limit_mm_per_prompt * bool(served.model.image_encoder),
            "max_body_bytes": MAX_IMAGE_BODY_BYTES if served.model.image_encoder else MAX_BODY_BYTES,
        }

    def open(self, call: Call) -> Reply:
        """Check a request and prepare its generations, or raise RequestError."""
        route, served = route_name(call.route), self.served
        if route.startswith("v1/models"):
            cards = [
                self.card,
                *(self.card | {"id": name, "parent": served.name} for name in served.input_processor.loras),
            ]
            by_route = {f"v1/models/{card['id']}": card for card in cards} | {
                "v1/models": {"object": "list", "data": cards}
            }
            if route in by_route:
                return Reply.of(by_route[route])
        if route and route not in ROUTES:
            own = (name for name, each in ROUTES.items() if not each.tasks or served.input_processor.task in each.tasks)
            routes = ", ".join(name for name in ("v1/models", *own) if name.startswith("v1/"))
            raise RequestError(f"There is no route {shown(route)}. The routes are {routes}.", status=404)
        if route and (tasks := ROUTES[route].tasks):
            served.input_processor.require_task(*tasks)
        body = {} if route and ROUTES[route].method == "GET" else read_body(replace(call, own_keys=self.own_keys))
        chosen = self._for_model(call.model, None if isinstance(body, str) else body.get("model"))
        if isinstance(body, str):
            reply = chosen.predict_text(body)
        elif route:
            reply = ROUTES[route].open(chosen.served, body)
        else:
            reply = open_envelope(chosen, body, call) or chosen.predict_json(body)
        reply.model = chosen.served.name
        return reply

    def _for_model(self, *names: Any) -> Self:
        """The service of the adapter that a request names. A model that never had adapters answers to any name."""
        name = next((name for name in names if name not in (None, "", self.served.name)), None)
        if name is None or not self.served.input_processor.adapters.has_had_any:
            return self
        chosen = copy.copy(self)
        chosen.served = self.served.with_adapter(name)
        return chosen

    @abstractmethod
    def predict_text(self, text: str) -> Reply: ...

    @abstractmethod
    def predict_json(self, body: Json) -> Reply: ...

    @abstractmethod
    def job(self, item: Any, options: Json) -> BatchItem:
        """One item of a KServe, Vertex AI or SageMaker batch."""

    def predict_tokens(self, prompt: str, options: Json, *, stream: bool, details: bool) -> Reply:
        """One input whose prediction is wanted token by token."""
        raise unsupported("stream" if stream else "details")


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

    def predict_tokens(self, prompt: str, options: Json, *, stream: bool, details: bool) -> Reply:
        _refuse_prompt_fields(options)
        return tgi.generate(self.served, prompt, self._greedy_unless_asked(options), stream=stream, details=details)

    def job(self, item: Any, options: Json) -> BatchItem:
        body = self._greedy_unless_asked(options | (item if isinstance(item, dict) else {"prompt": item}))
        for name in ("stream", "details", "logprobs", "tools"):
            if body.get(name):
                raise RequestError(
                    f"{name} is not supported where a prediction is one text; use OpenAI's routes.", name
                )
        _refuse_prompt_fields(body)
        if body.get("n") not in (None, 1):
            raise _one_choice()
        if body.get("messages") is not None:
            (writer,) = chat_writers(self.served, parse(ChatRequest, body), DEFAULT_MAX_TOKENS)
            return BatchItem([writer.choice], lambda: _answer(writer))
        first, *others = completion_writers(self.served, parse(CompletionRequest, body), DEFAULT_MAX_TOKENS)
        if others:
            raise _one_choice()
        return BatchItem([first.choice], lambda: whole_choice(first)["text"])

    def _greedy_unless_asked(self, options: Json) -> Json:
        """Outside the chat APIs, a model that does not ask for sampling is greedy, as in transformers."""
        sampling = ("temperature", "do_sample", "top_p", "top_k", "min_p", "typical_p", "seed")
        asks = any(options.get(name) is not None for name in sampling)
        return options if asks or self.served.input_processor.defaults.samples else options | {"temperature": 0}


def _refuse_prompt_fields(options: Json) -> None:
    if options.get("prompt_logprobs") is not None or options.get("return_token_ids"):
        name = "return_token_ids" if options.get("return_token_ids") else "prompt_logprobs"
        raise unsupported(name, "This format's reply has no place for it; use OpenAI's routes.")


def _one_choice() -> RequestError:
    return RequestError("An item has one prompt and one choice. Send more items instead.", "n")


def _answer(writer: ChatWriter) -> str | Json:
    """A prediction has no place for thinking, so an item that never got past it gets an error in its place."""
    content, thought = whole_choice(writer)["message"]["content"], writer.turn.num_reasoning_tokens
    if content or not thought:
        return str(content or "")
    message = (
        f"The model thought for {thought} tokens and gave no answer. Raise max_tokens, "
        'set a thinking_token_budget below it, or set reasoning_effort to "none".'
    )
    return error_object(RequestError(message, "max_tokens", code="no_answer_after_thinking"))
