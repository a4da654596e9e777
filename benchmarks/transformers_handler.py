"""The handler that one would write without tsllm, as a yardstick for start-up time."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer
from ts.torch_handler.base_handler import BaseHandler


class TransformersHandler(BaseHandler):  # type: ignore[misc]
    def initialize(self, context: Any) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(context.system_properties["model_dir"])
        self.model = AutoModelForCausalLM.from_pretrained(context.system_properties["model_dir"])

    def handle(self, data: list[dict[str, Any]], context: Any) -> list[str]:
        request = data[0]["body"]
        inputs = self.tokenizer(request["prompt"], return_tensors="pt")
        return [self.tokenizer.decode(self.model.generate(**inputs, max_new_tokens=request["max_tokens"])[0])]
