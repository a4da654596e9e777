"""Serves embedders, rerankers and classifiers at /predictions/NAME, and in the batch formats of envelopes.py."""

from typing import Any

from tsllm.engine.scores import relevance, score
from tsllm.errors import RequestError
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.reply import Choice, Reply, to_json
from tsllm.protocols.openai import embeddings, scoring
from tsllm.protocols.predict.envelopes import BatchItem
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service, TextService


class EmbeddingService(Service):
    output_name, output_type = "embedding", "FP32"
    own_keys = ("input",)

    def predict_text(self, text: str) -> Reply:
        job = self.job(text, {})
        return Reply(job.choices, lambda: to_json(job.result()))

    def predict_json(self, body: Json) -> Reply:
        return embeddings.create_embeddings(self.served, body)

    def job(self, item: Any, options: Json) -> BatchItem:
        """An item is a text, token ids, or an object with `input` or `text` and options of its own."""
        given = (
            {_SPELLINGS.get(key, str(key)): value for key, value in item.items()}
            if isinstance(item, dict)
            else {"input": item}
        )
        poolings, vectors = embeddings.start_embeddings(
            self.served, parse(embeddings.EmbeddingRequest, _with_flags(options) | given)
        )
        if len(poolings) > 1:
            raise RequestError("An item is one text. Send more items instead.", "input")
        return BatchItem([Choice(poolings[0])], lambda: vectors()[0].tolist())


class RerankService(Service):
    output_name, output_type = "relevance_score", "FP32"
    own_keys = ("query", "documents")

    def predict_text(self, text: str) -> Reply:
        raise RequestError('A reranker takes JSON such as {"query": "...", "documents": ["..."]}.', "query")

    def predict_json(self, body: Json) -> Reply:
        return embeddings.rerank(self.served, body)

    def job(self, item: Any, options: Json) -> BatchItem:
        """An item is a pair, as a list or an object; or a document, with the query among the options."""
        if isinstance(item, list) and len(item) == 2:
            item = {"query": item[0], "document": item[1]}
        elif isinstance(item, dict) and "text_pair" in item:  # as in Hugging Face's containers
            item = {"query": item.get("text"), "document": item["text_pair"]}
        given = dict(item) if isinstance(item, dict) else {"document": item}
        documents = [given.pop("document", None) or given.pop("text", "")]
        request = parse(embeddings.RerankRequest, _with_flags(options) | given | {"documents": documents})
        (chunks,), value = embeddings.start_pairs(self.served, request), relevance if request.use_activation else score
        return BatchItem([Choice(chunk) for chunk in chunks], lambda: value(max(chunks, key=score)))


class ClassificationService(Service):
    output_name, output_type = "probs", "FP32"
    own_keys = ("input",)

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self.card["labels"] = list(served.model.require_embedder("classify").model.labels)

    def predict_text(self, text: str) -> Reply:
        job = self.job(text, {})
        return Reply(job.choices, lambda: to_json(job.result()))

    def predict_json(self, body: Json) -> Reply:
        return scoring.classify(self.served, body)

    def job(self, item: Any, options: Json) -> BatchItem:
        """An item is a text, token ids, a pair of texts, or an object with options of its own."""
        if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
            item = {"text": item[0], "text_pair": item[1]}
        given = dict(item) if isinstance(item, dict) else {"input": item}
        if "text_pair" in given:
            given["input"] = {key: given.pop(key, None) for key in ("text", "text_pair")}
        body = _with_flags(options) | {_SPELLINGS.get(key, str(key)): value for key, value in given.items()}
        poolings, results = scoring.start_classification(self.served, body)
        if len(poolings) > 1:
            raise RequestError("An item is one text or one pair. Send more items instead.", "input")
        return BatchItem(
            [Choice(poolings[0])], lambda: results()[0]._asdict(), lambda: list(results()[0].probabilities.values())
        )


_SPELLINGS = {"text": "input", "content": "input"}
_SERVICES: dict[str, type[Service]] = {
    "generate": TextService,
    "embed": EmbeddingService,
    "rerank": RerankService,
    "classify": ClassificationService,
}


def service_for(served: Served) -> Service:
    return _SERVICES[served.input_processor.task](served)


def _with_flags(options: Json) -> Json:
    """An envelope's `truncate` is a number of tokens for a generator, and here it may be a flag too."""
    is_flag = isinstance(options.get("truncate_prompt_tokens"), bool)
    return {"truncate" if is_flag and key == "truncate_prompt_tokens" else key: value for key, value in options.items()}
