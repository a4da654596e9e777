"""The methods that `tsllm.LLM` and a GenerationHandler's `self.llm` share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np

from tsllm.engine.embedder import PairOptions
from tsllm.engine.generation import Generation
from tsllm.engine.input_processor import Prompt
from tsllm.engine.outputs import Output, Update
from tsllm.engine.scores import CLASSIFYING_TASKS, SCORING_TASKS, Classified, Ranked, classified, ranking, start_scores
from tsllm.errors import RequestError, item_name, naming_item
from tsllm.loading.loaded_model import LoadedModel
from tsllm.sampling.params import SamplingParams
from tsllm.text.templates.chat_format import ChatPrompt
from tsllm.text.templates.chat_template import Message
from tsllm.text.templates.images import ImagePart, is_image, with_placeholders

DEFAULT_MAX_TOKENS = 256

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = str | Sequence[str | None] | None


class TextGenerator(ABC):
    """Turns prompts into generations. A subclass decides who runs the engine."""

    @property
    @abstractmethod
    def model(self) -> LoadedModel: ...

    @abstractmethod
    def _run(self, generations: list[Generation]) -> None:
        """Return once all have finished."""

    @abstractmethod
    def _follow(self, generation: Generation) -> Iterator[Update]:
        """Give its updates as they come, and abort it if the iterator is closed."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        lora: Loras = None,
        suffix: str | Sequence[str | None] | None = None,
    ) -> list[Output]:
        """Continue each prompt, a string or a list of token ids, in one batch. Outputs keep the prompts' order.

        `sampling_params` is one for all, or one for each. So is `lora`, the name of an adapter, and `suffix`, the text
        after the gap that a code model is to fill. Without a max_tokens, a prompt gets up to 256.
        """
        batch = list(_as_batch(prompts))
        suffixes = [suffix] * len(batch) if suffix is None or isinstance(suffix, str) else suffix
        if len(suffixes) != len(batch):
            raise RequestError(f"There are {len(batch)} prompts but {len(suffixes)} suffixes.")
        for index, own in enumerate(suffixes):
            if own:
                with naming_item(item_name("prompts", index, len(batch))):
                    batch[index] = self.model.input_processor.fim_encoder(own)(batch[index])
        return self._generate(batch, sampling_params, lora, "prompts")

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        lora: Loras = None,
        **variables: Any,
    ) -> list[Output]:
        """Answer one conversation, or several. Further keywords, such as `tools`, go to the chat template.

        A message's content may have parts such as {"type": "image", "image": a PIL image, a Path, bytes or a URL}.
        """
        single = len(messages) > 0 and isinstance(messages[0], dict)
        conversations = cast(Sequence[Sequence[Message]], [messages] if single else messages)
        prompts, starts_text = [], []
        for index, conversation in enumerate(conversations):
            with naming_item(item_name("messages", index, len(conversations))):
                prompt = self._chat_prompt(conversation, **variables)
                prompts.append(self.model.encode_chat(prompt))
            starts_text.append(prompt.starts_reply)
        return self._generate(prompts, sampling_params, lora, "messages", starts_text)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        suffix: str | None = None,
    ) -> Iterator[str]:
        """The text that follows one prompt, or answers one conversation, in pieces as it is written."""
        is_chat = len(prompt) > 0 and isinstance(prompt[0], dict)
        if is_chat and suffix:
            raise RequestError("suffix goes with a prompt, not with a conversation.", "suffix")
        ids = self.encode_chat(cast(Sequence[Message], prompt)) if is_chat else cast(Prompt, prompt)
        if suffix:
            ids = self.model.input_processor.fim_encoder(suffix)(ids)
        generation = self._prepare(ids, sampling_params or SamplingParams())
        generation.adapter = self.model.input_processor.adapter_number(lora)
        if is_chat:
            generation.start_text()

        def pieces() -> Iterator[str]:
            yield from (update.text for update in self._follow(generation) if update.text)
            if generation.error:
                raise generation.error

        return pieces()

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        input_type: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        lora: Loras = None,
    ) -> np.ndarray:
        """A row of float32 for each text or list of token ids. One that is too long is an error, unless `truncate`.

        `input_type` is "query" or "document", for a model that treats them differently.
        """
        embedder = self.model.require_embedder("embed")
        embedder.check_dimensions(dimensions)
        poolings = embedder.texts(_as_batch(texts), embedder.prompt(prompt_name, input_type), truncate, input_type)
        self._run_as_one(poolings, lora)
        vectors = [embedder.vector(each, dimensions) for each in poolings]
        return np.stack(vectors) if vectors else np.empty((0, dimensions or embedder.width), np.float32)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
        lora: str | None = None,
    ) -> list[Ranked]:
        """Each document's `index` and `relevance_score`, from 0 to 1, best first.

        `instruction` says what makes a document relevant, to a model whose prompt has a place for that.
        """
        listed = [documents] if isinstance(documents, str) else documents
        poolings = self.model.require_embedder("rerank").pairs(query, listed, truncate, PairOptions(instruction))
        self._run_as_one(poolings, lora)
        return ranking(poolings, top_n)

    def classify(
        self,
        texts: Prompt | Sequence[Prompt | dict[str, str]],
        *,
        use_activation: bool = True,
        truncate: bool = False,
        lora: Loras = None,
    ) -> list[Classified]:
        """The `label` and `probabilities` of each text, list of token ids, or pair as {"text": …, "text_pair": …}.

        Without `use_activation`, the numbers are the logits.
        """
        embedder = self.model.require_embedder(*CLASSIFYING_TASKS)
        items = [texts] if isinstance(texts, dict) else _as_batch(cast(Sequence[Prompt], texts))
        poolings = [embedder.text_or_pair(item, f"input.{index}", truncate) for index, item in enumerate(items)]
        self._run_as_one(poolings, lora)
        return [classified(each, embedder.model, use_activation=use_activation) for each in poolings]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        use_activation: bool = True,
        truncate: bool = False,
        lora: str | None = None,
    ) -> list[float]:
        """A reranker's relevance, or an embedder's cosine, for each document with the one query or with its own."""
        embedder = self.model.require_embedder(*SCORING_TASKS)
        sides = [[side] if isinstance(side, str) else side for side in (queries, documents)]
        poolings, scores = start_scores(embedder, *sides, truncate=truncate, instruction=instruction)
        self._run_as_one(poolings, lora)
        return scores(use_activation)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.model.input_processor.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The token ids of a conversation, up to where its answer starts. The list carries any images along."""
        return self.model.encode_chat(self._chat_prompt(messages, **variables))

    def _chat_prompt(self, messages: Sequence[Message], **variables: Any) -> ChatPrompt:
        self.model.input_processor.require_tokenizer()
        assert self.model.chat_format
        tools, images = variables.pop("tools", None) or (), list[ImagePart]()
        texts = [_without_images(message, images, f"messages.{i}.content") for i, message in enumerate(messages)]
        self.model.check_images(images)
        continues = bool(variables.pop("continue_final_message", False))
        opens = bool(variables.pop("add_generation_prompt", not continues))
        return self.model.chat_format.prompt(
            texts,
            tools,
            add_generation_prompt=opens,
            continue_final_message=continues,
            variables=variables,
            images=images,
        )

    def _generate(
        self, prompts: Sequence[Prompt], params: Params, lora: Loras, param: str, starts_text: Sequence[bool] = ()
    ) -> list[Output]:
        """`param` is the name by which errors call the list. `starts_text` says which get a reply of their own."""
        params = params or SamplingParams()
        if isinstance(params, SamplingParams):
            self.model.input_processor.require_task("generate")
            self.model.input_processor.check_params(params)
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts but {len(params)} SamplingParams.")
        generations = []
        for index, pair in enumerate(zip(prompts, params, strict=True)):
            with naming_item(item := item_name(param, index, len(prompts))):
                generations.append(self._prepare(*pair))
            generations[-1].item = item
        for generation in itertools.compress(generations, starts_text):
            generation.start_text()
        self._run_as_one(generations, lora)
        return [generation.output() for generation in generations]

    def _run_as_one(self, generations: Sequence[Generation], lora: Loras) -> None:
        """As the sequences of one request."""
        names = [lora] * len(generations) if lora is None or isinstance(lora, str) else lora
        if len(names) != len(generations):
            raise RequestError(f"There are {len(generations)} prompts but {len(names)} adapters.")
        for index, (generation, name) in enumerate(zip(generations, names, strict=True)):
            generation.request = generations[0].request
            with naming_item(f"lora[{index}]" if names is lora else None):
                generation.adapter = self.model.input_processor.adapter_number(name)
        self._run(list(generations))

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        return self.model.input_processor.prepare(prompt, params, default_max_tokens=DEFAULT_MAX_TOKENS)


def _as_batch(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
    return cast(Sequence[Prompt], [prompts] if single else prompts)


def _without_images(message: Message, images: list[ImagePart], param: str) -> Message:
    content = message.get("content")
    has_images = isinstance(content, list) and any(map(is_image, content))
    return message | {"content": with_placeholders(message["content"], images, param)} if has_images else message
