"""The methods that `tsllm.LLM` and a GenerationHandler's `self.llm` share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, cast

from tsllm.engine.generation import Generation
from tsllm.engine.input_processor import Prompt
from tsllm.engine.outputs import Output, Update
from tsllm.errors import RequestError
from tsllm.loading.loader import LoadedModel
from tsllm.sampling.params import SamplingParams
from tsllm.text.chat_template import Message

DEFAULT_MAX_TOKENS = 256

Params = SamplingParams | Sequence[SamplingParams] | None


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

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[Output]:
        """Continue each prompt, a string or a list of token ids, in one batch. Outputs keep the prompts' order.

        `sampling_params` is one for all, or one for each. Without a max_tokens, a prompt gets up to 256.
        """
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch = cast(Sequence[Prompt], [prompts] if single else prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch):
            raise RequestError(f"There are {len(batch)} prompts but {len(each)} SamplingParams.")
        generations = [self._prepare(*pair) for pair in zip(batch, each, strict=True)]
        for generation in generations:
            generation.request = generations[0].request
        self._run(generations)
        return [generation.output() for generation in generations]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        **variables: Any,
    ) -> list[Output]:
        """Answer one conversation, or several. Further keywords, such as `tools`, go to the chat template."""
        single = len(messages) > 0 and isinstance(messages[0], dict)
        conversations = cast(Sequence[Sequence[Message]], [messages] if single else messages)
        return self.generate([self.encode_chat(each, **variables) for each in conversations], sampling_params)

    def stream(
        self, prompt: Prompt | Sequence[Message], sampling_params: SamplingParams | None = None
    ) -> Iterator[str]:
        """The text that follows one prompt, or answers one conversation, in pieces as it is written."""
        is_chat = len(prompt) > 0 and isinstance(prompt[0], dict)
        ids = self.encode_chat(cast(Sequence[Message], prompt)) if is_chat else cast(Prompt, prompt)
        generation = self._prepare(ids, sampling_params or SamplingParams())

        def pieces() -> Iterator[str]:
            yield from (update.text for update in self._follow(generation) if update.text)
            if generation.error:
                raise generation.error

        return pieces()

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.model.input_processor.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The token ids of a conversation, up to where its answer starts."""
        self.model.input_processor.require_tokenizer()
        assert self.model.chat_format
        tools = variables.pop("tools", None) or ()
        return self.encode(self.model.chat_format.prompt(messages, tools, variables=variables).text)

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        return self.model.input_processor.prepare(prompt, params, default_max_tokens=DEFAULT_MAX_TOKENS)
