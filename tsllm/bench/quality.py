"""How far one model's predictions are from another's, on ordinary prose."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tsllm.api.llm import LLM
from tsllm.checkpoints.folder import Checkpoint
from tsllm.sampling.logprobs import log_softmax
from tsllm.scheduling.sequence import Sequence

PROSE = Path(__file__).with_name("prose.txt")  # model-written for this purpose, so no model was trained on it
_BUILD_TOKENS = 256  # enough for one significant digit or two, in seconds


@dataclass(frozen=True)
class Loss:
    tokens: int
    kl_divergence: float  # the mean, in nats
    agreement: float  # how often the likeliest token is the same
    perplexity_ratio: float


def all_logits(llm: LLM, tokens: list[int]) -> np.ndarray:
    """A row for every position, by the path that serving takes."""
    engine, sequence = llm.model.engine, Sequence(tokens, logits_from=0)
    engine.scheduler.add(sequence)
    parts = []
    while sequence.num_computed_tokens < len(tokens):
        logits = engine.runner.run(engine.scheduler.schedule()).logits
        parts.append(logits.copy() if isinstance(logits, np.ndarray) else logits.float().cpu().numpy().copy())
    engine.scheduler.remove(sequence)
    return np.concatenate(parts)


def compare(reference: Iterable[np.ndarray], other: Iterable[np.ndarray], tokens: list[int]) -> Loss:
    def rows() -> Iterator[tuple[float, float, float]]:
        for expected, got, following in zip(reference, other, tokens[1:], strict=False):
            p, q = log_softmax(expected.astype(np.float64)), log_softmax(got.astype(np.float64))
            yield (np.exp(p) * (p - q)).sum(), p.argmax() == q.argmax(), p[following] - q[following]

    divergence, agreement, surprise = np.mean(list(rows()), axis=0)
    return Loss(len(tokens) - 1, float(divergence), float(agreement), float(np.exp(surprise)))


def quantization_loss(original: Checkpoint, archive: Path, *, trust_remote_code: bool = False) -> Loss:
    settings: dict[str, Any] = {"trust_remote_code": trust_remote_code, "device": "cpu", "tensor_parallel_size": 1}
    settings["limit_mm_per_prompt"] = 0
    with LLM(original, **settings) as llm:
        tokens = llm.model.input_processor.encode(PROSE.read_text("utf-8"))[
            : min(_BUILD_TOKENS, llm.model.input_processor.max_model_len)
        ]
        llm.model.input_processor.check_token_ids("The tokenizer's output", tokens)
        reference = all_logits(llm, tokens)
    with LLM(archive, max_model_len=len(tokens), **settings) as llm:
        return compare(reference, all_logits(llm, tokens), tokens)
