"""Retrieval before generation: finds the passages that best fit a question, and streams an answer from them.

    tsllm build MODEL --handler examples/retrieval_handler.py --extra-files passages.txt

passages.txt has a passage on each line. The request is {"question": "..."}, and the header X-Sources of the reply
lists the lines that were used. Put a search service or a vector store in the place of `_search`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ts.context import Context
from ts.utils.util import PredictionException

from tsllm import SamplingParams
from tsllm.handlers import GenerationHandler


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


class RetrievalHandler(GenerationHandler):
    def initialize(self, context: Context) -> None:
        super().initialize(context)
        self.top_k = int(context.model_yaml_config["handler"].get("top_k", 2))
        self.passages = Path(context.system_properties["model_dir"], "passages.txt").read_text("utf-8-sig").splitlines()
        self.words = [_words(passage) for passage in self.passages]
        counts = Counter(word for words in self.words for word in words)
        self.weights = {word: math.log(1 + len(self.words) / count) for word, count in counts.items()}

    def preprocess(self, data: list[dict[str, Any]]) -> list[dict[str, str]]:
        body = data[0].get("body")
        if not (isinstance(body, dict) and isinstance(question := body.get("question"), str)):
            raise PredictionException('Send JSON such as {"question": "..."}.', 422)
        if not (found := self._search(question)):
            raise PredictionException("No passage has a word of the question.", 404)
        self.context.set_response_header(0, "X-Sources", ",".join(str(index + 1) for index in found))
        self.context.metrics.add_counter("PassagesRetrieved", len(found))
        notes = "\n".join(self.passages[index] for index in found)
        return [{"role": "user", "content": f"{notes}\n\nAnswer from the notes above: {question}"}]

    def inference(self, data: list[dict[str, str]], *args: Any, **kwargs: Any) -> list[Iterator[str]]:
        return [self.llm.stream(data, SamplingParams(max_tokens=128, temperature=0))]

    def _search(self, question: str) -> list[int]:
        asked = _words(question)
        scores = {index: sum(self.weights[word] for word in asked & words) for index, words in enumerate(self.words)}
        return sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True)[: self.top_k]
