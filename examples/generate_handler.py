"""An ordinary transformers handler, ported.

Its initialize loaded a tokenizer and a model, and its inference called model.generate and tokenizer.batch_decode.
Those lines are now `super().initialize` and `self.llm.generate`; the rest is as it was.
"""

from typing import Any

from ts.context import Context
from ts.utils.util import PredictionException

from tsllm import Output, SamplingParams
from tsllm.handlers import GenerationHandler


class GenerateHandler(GenerationHandler):
    def initialize(self, context: Context) -> None:
        super().initialize(context)
        self.max_new_tokens = int(context.model_yaml_config["handler"].get("max_new_tokens", 50))

    def preprocess(self, data: list[dict[str, Any]]) -> list[str]:
        texts = [row.get("data") or row.get("body") for row in data]
        if not all(isinstance(text, str | bytes | bytearray) for text in texts):
            raise PredictionException("Send the prompt as plain text.", 415)
        return [text.decode(errors="replace") if isinstance(text, bytes | bytearray) else str(text) for text in texts]

    def inference(self, data: list[str], *args: Any, **kwargs: Any) -> list[Output]:
        return self.llm.generate(data, SamplingParams(max_tokens=self.max_new_tokens, temperature=0))

    def postprocess(self, data: list[Output]) -> list[dict[str, str]]:
        return [{"generated_text": output.text} for output in data]
