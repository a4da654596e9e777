"""The engine without a server."""

import threading
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from tsllm.archive.reader import open_model
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.generation import Generation
from tsllm.engine.input_processor import Prompt
from tsllm.engine.outputs import Output
from tsllm.errors import RequestError, TsllmError
from tsllm.loading.loader import LoadedModel, load_model
from tsllm.sampling.params import SamplingParams
from tsllm.text.chat_template import Message

DEFAULT_MAX_TOKENS = 256

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A hub id, a model folder, a llama2.c file or an archive, loaded in this process.

    Settings given here win over an archive's. An archive's handler and engine are never run, and a model's own
    code only with trust_remote_code=True.
    """

    def __init__(self, model: str | Path | Checkpoint, *, revision: str | None = None, **settings: Any) -> None:
        with open_model(model, settings, revision) as (checkpoint, self.settings):
            self._model: LoadedModel | None = load_model(checkpoint, self.settings)
        self._lock = threading.Lock()

    @property
    def model(self) -> LoadedModel:
        if self._model is None:
            raise TsllmError("This LLM is closed.")
        return self._model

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
        prepare = self.model.input_processor.prepare
        return self._run(
            [prepare(*pair, default_max_tokens=DEFAULT_MAX_TOKENS) for pair in zip(batch, each, strict=True)]
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        **variables: Any,
    ) -> list[Output]:
        """Answer one conversation, or several. Further keywords, such as `tools`, go to the chat template."""
        input_processor, chat_format = self.model.input_processor, self.model.chat_format
        input_processor.require_tokenizer()
        assert chat_format
        tools = variables.pop("tools", None) or ()
        single = len(messages) > 0 and isinstance(messages[0], dict)
        conversations = cast(Sequence[Sequence[Message]], [messages] if single else messages)
        texts = [chat_format.prompt(conversation, tools, variables=variables).text for conversation in conversations]
        return self.generate(
            [input_processor.encode(text, add_special_tokens=False) for text in texts], sampling_params
        )

    def close(self) -> None:
        """Free the weights, the cache and the threads."""
        self._model = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, generations: list[Generation]) -> list[Output]:
        engine = self.model.engine
        with self._lock:
            try:
                for generation in generations:
                    engine.add(generation)
                while engine.busy:
                    engine.step()
            except BaseException:  # Ctrl-C too
                engine.abort_all()
                raise
        return [generation.output() for generation in generations]
