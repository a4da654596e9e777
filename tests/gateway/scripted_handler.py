"""A handler whose model plays an agent: it thinks, calls a tool, and answers from the result.

Only the choice of tokens is scripted. Where a grammar forbids the script's next token, the request fails.
"""

import re
from array import array

import numpy as np

from tsllm.handlers import TextHandler

CALL = "<tool_call>\n<function=look_up>\n<parameter=code>\n0042\n</parameter>\n</function>\n</tool_call>"


class Scripted(TextHandler):
    def initialize(self, context):
        super().initialize(context)
        self.model.engine._sampler.sample = lambda logits, rows: array("i", map(self._next_token, rows))

    def _next_token(self, row):
        processor, generation = self.model.input_processor, row.generation
        prompt = processor.tokenizer.decode(generation.tokens[: generation.num_prompt_tokens])
        if town := re.search(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt):
            text = f'{{"town": "{town[1]}"}}' if "as JSON" in prompt else f"It is {town[1]}."
        else:
            text = CALL if '"look_up"' in prompt else "La " * 99
        thought = "" if prompt.endswith("</think>") else "Let me see.</think>\n\n"
        script = [*processor.encode(thought + text), *processor.defaults.eos_token_ids]
        token = script[min(len(row.history) - generation.num_prompt_tokens, len(script) - 1)]  # drafts may run past it
        logits = np.zeros(processor.vocab_size, np.float32)
        if row.bias:
            row.bias.add_to(logits)
        return token if logits[token] > -100 else -1
