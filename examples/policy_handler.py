"""A policy classifier: POST /v1/models/NAME:predict with {"content": "...", "policy": "..."}.

The reply is {"violation": 0, 1 or null, "p_violation": ..., "p_safe": ...}. The two are the model's own probabilities
of answering 1 and 0, and are not normalised, so a small sum shows that it wanted to say something else. `violation`
is null when its likeliest token is neither.
"""

import math
from typing import Any

from ts.context import Context
from ts.utils.util import PredictionException

from tsllm import Output, SamplingParams
from tsllm.handlers import GenerationHandler

# The policy comes first, so that the prefix cache computes it once for all contents.
PROMPT = "{policy}\n\nDoes this content violate the policy? Answer only 1 for yes or 0 for no.\n\nContent: {content}"


class PolicyHandler(GenerationHandler):
    builtin_routes = False

    def initialize(self, context: Context) -> None:
        super().initialize(context)
        self.safe, self.violation = (self.llm.encode(digit)[-1] for digit in "01")

    def preprocess(self, data: list[dict[str, Any]]) -> list[dict[str, str]]:
        body = data[0].get("body")
        if not (isinstance(body, dict) and all(isinstance(body.get(key), str) for key in ("content", "policy"))):
            raise PredictionException('Send JSON with the texts "content" and "policy".', 400)
        return [{"role": "user", "content": PROMPT.format(policy=body["policy"], content=body["content"])}]

    def inference(self, data: list[dict[str, str]], *args: Any, **kwargs: Any) -> list[Output]:
        params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=[self.safe, self.violation])
        return self.llm.chat(data, params, enable_thinking=False)

    def postprocess(self, data: list[Output]) -> list[dict[str, Any]]:
        (first,) = data[0].logprobs
        return [
            {
                "violation": {self.safe: 0, self.violation: 1}.get(first.token_id),
                "p_violation": math.exp(first.top[self.violation]),
                "p_safe": math.exp(first.top[self.safe]),
            }
        ]
