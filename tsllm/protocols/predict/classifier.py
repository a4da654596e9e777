"""A language model as a judge: a policy and a text go in, and each label's probability comes out."""

import functools
import math
import re
from collections import defaultdict
from typing import Any

from tsllm.errors import RequestError, shown
from tsllm.protocols.http.errors import error_object
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.reply import Choice, Reply, to_json
from tsllm.protocols.openai.schemas import ClassifyRequest
from tsllm.protocols.predict.envelopes import BatchItem, batch_reply
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service
from tsllm.sampling.params import SamplingParams
from tsllm.work.clients import current_client

# The policy comes first, so that the prefix cache computes it once for all contents.
DEFAULT_TEMPLATE = "{policy}\n\nText: {content}\n\nAnswer with one of: {labels}."
_PLACEHOLDER = re.compile(r"\{(policy|content|labels)\}")
_LEAST_SHARE = 1e-9  # where rounding leaves a label none


class ClassifierService(Service):
    output_name = "classification"

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        served.input_processor.require_task("generate")
        self._labels = served.settings.labels or []
        self._template = served.settings.prompt_template or DEFAULT_TEMPLATE
        # A policy that cannot fit is tokenized once, not again with each of a thousand contents.
        self._count_tokens = functools.lru_cache(1)(lambda text, client: len(served.input_processor.encode(text)))

    def predict_text(self, text: str) -> Reply:
        return self.predict_json({"content": text})

    def predict_json(self, body: Json) -> Reply:
        request = parse(ClassifyRequest, body)
        if isinstance(request.content, list):
            self._check_policy(request.policy)
            return batch_reply(self, request.content, {"policy": request.policy}, "content", lambda results: results)
        job = self._classify(request.policy, request.content)
        return Reply(job.choices, lambda: to_json(job.result()))

    def job(self, item: Any, options: Json) -> BatchItem:
        """A bad item fails alone."""
        try:
            request = parse(ClassifyRequest, options | (item if isinstance(item, dict) else {"content": item}))
            if not isinstance(request.content, str):
                raise RequestError(f"An item's content must be a string, not {shown(request.content)}.", "content")
            return self._classify(request.policy, request.content)
        except RequestError as error:
            failure = error_object(error)
            return BatchItem([], lambda: failure)

    def _check_policy(self, policy: str | None) -> None:
        if policy:
            self.served.input_processor.check_length(self._count_tokens(policy, current_client()), 1)
        if policy is None and self.served.settings.prompt_template and "{policy}" in self._template:
            raise RequestError("policy is required, since the prompt_template has {policy}.", "policy")
        if policy and "{policy}" not in self._template:
            raise RequestError("policy would be ignored, since the prompt_template has no {policy}.", "policy")

    def _classify(self, policy: str | None, content: str) -> BatchItem:
        self._check_policy(policy)
        if not content:
            raise RequestError("content is empty.", "content")
        start, sequences = self._label_tokens(policy or "", self.served.hooks.prompt(content))
        endings = defaultdict(list)  # labels that differ only in their last token share one pass
        for tokens in sequences:
            endings[tokens[:-1]].append(tokens[-1])
        choices = {}
        for stem, last_tokens in endings.items():
            params = SamplingParams(
                max_tokens=1,
                temperature=0,
                logprob_token_ids=last_tokens,
                prompt_logprobs=0 if len(stem) > start else None,
                prompt_logprobs_from=start,
            )
            choices[stem] = Choice(self.served.input_processor.prepare(stem, params))
            choices[stem].generation.adapter = self.served.adapter

        def result() -> Json:
            logprobs = [_logprob(choices[tokens[:-1]], tokens[-1]) for tokens in sequences]
            return self._verdict(_exclusive([tokens[start:] for tokens in sequences], logprobs))

        return BatchItem(list(choices.values()), result)

    def _label_tokens(self, policy: str, content: str) -> tuple[int, list[tuple[int, ...]]]:
        """How many tokens all share with the prompt, and the tokens of the prompt followed by each label."""
        fields, chat_format = {"policy": policy, "content": content}, self.served.chat_format

        def filled(slot: re.Match[str]) -> str:
            if slot[1] == "labels":
                return ", ".join(self._labels)
            return chat_format.guard.field(fields[slot[1]], before=self._template[: slot.start()])

        text = _PLACEHOLDER.sub(filled, self._template)  # one pass: users' braces stay text
        chat = chat_format.template.source() is not None
        text = chat_format.question(text) if chat else chat_format.guard.resolve(text)
        space = "" if text[-1].isspace() else " "

        def encode(ending: str) -> tuple[int, ...]:
            return tuple(self.served.input_processor.encode(text + ending, add_special_tokens=not chat))

        prompt = encode("")
        self.served.input_processor.check_length(len(prompt), 1)
        sequences = [encode(label if label[0].isspace() else space + label) for label in self._labels]
        start = min(len(prompt), *(len(tokens) - 1 for tokens in sequences))
        while any(tokens[:start] != prompt[:start] for tokens in sequences):
            start -= 1
        if start < 1:
            raise RequestError("The prompt is too short to be followed by a label.", "content")
        return start, sequences

    def _verdict(self, logprobs: list[float]) -> Json:
        best = max(logprobs)
        weights = [math.exp(logprob - best) for logprob in logprobs]
        label, edit = self._labels[logprobs.index(best)], self.served.hooks.reply
        return {
            "label": edit(label) if edit else label,
            "probabilities": {name: weight / sum(weights) for name, weight in zip(self._labels, weights, strict=True)},
            "logprobs": dict(zip(self._labels, logprobs, strict=True)),
        }


def _exclusive(labels: list[tuple[int, ...]], logprobs: list[float]) -> list[float]:
    """A label whose tokens start others', as 1 starts 10, keeps only the share that goes on to none of them."""
    own: dict[tuple[int, ...], float] = {}
    given = dict(zip(labels, logprobs, strict=True))
    taken = dict.fromkeys(labels, 0.0)  # the share of each that longer ones have
    for label in sorted(given, key=len, reverse=True):
        own[label] = given[label] + math.log(max(1 - taken[label], _LEAST_SHARE))
        for stem in (label[:length] for length in range(1, len(label))):
            if stem in given:
                taken[stem] += math.exp(own[label] - given[stem])
    return [own[label] for label in labels]


def _logprob(choice: Choice, last_token: int) -> float:
    scored = choice.updates[-1].logprob
    assert scored
    return sum(token.logprob for token in choice.generation.prompt_logprobs) + scored.top[last_token]
