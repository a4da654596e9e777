"""What a step costs with a prediction head, on random weights in published models' shapes.

Random weights say nothing about how many draft tokens are accepted, so this gives costs and no speed-up. Each is the
median of runs that take turns with the same model without its head, in that model's plain steps.
"""

import argparse
import statistics
import tempfile
import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from random_model import random_checkpoint

from tsllm.models.assistant import describe_assistant
from tsllm.models.description import Description
from tsllm.models.registry import describe
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK
from tsllm.native.runtime import Runtime
from tsllm.runners.base import CacheSizes
from tsllm.runners.cpu.runner import CpuRunner
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW
from tsllm.scheduling.sequence import Sequence, Span, Store

_MOST_DRAFTS = 3
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _qwen(hidden: int, inner: int, layers: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    config = {"model_type": "qwen3_5_text", "hidden_size": hidden, "intermediate_size": inner, "vocab_size": 248320}
    config |= {"num_hidden_layers": layers, "layer_types": ([_LINEAR] * 3 + [_FULL]) * (layers // 4)}
    config |= dict(zip(("num_attention_heads", "num_key_value_heads", "linear_num_value_heads"), heads, strict=True))
    return config | {"tie_word_embeddings": True}


def _gemma(hidden: int, inner: int, kinds: list[str], heads: int, **more: Any) -> dict[str, Any]:
    config = {"model_type": "gemma4_text", "hidden_size": hidden, "intermediate_size": inner, "layer_types": kinds}
    return config | {"num_hidden_layers": len(kinds), "num_attention_heads": heads, "num_key_value_heads": 1} | more


MODELS = {
    "tiny": _qwen(256, 512, 4, (2, 1, 16)) | {"vocab_size": 4096},
    "Qwen3.5-0.8B": _qwen(1024, 3584, 24, (8, 2, 16)),
    "Qwen3.5-2B": _qwen(2048, 6144, 24, (8, 2, 16)),
    "Qwen3.5-4B": _qwen(2560, 9216, 32, (16, 4, 32)),
    "tiny Gemma": _gemma(256, 512, [_SLIDING, _FULL], 8, hidden_size_per_layer_input=0),
    "Gemma-4-E2B": _gemma(
        1536, 6144, ([_SLIDING] * 4 + [_FULL]) * 7, 8, num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
}
ASSISTANT = {"model_type": "gemma4_assistant", "use_ordered_embeddings": True}
ASSISTANT_TEXT = _gemma(256, 2048, [_SLIDING] * 3 + [_FULL], 4)


def _weights(folder: Path, config: dict[str, Any], quantization: str, description: Description) -> DescribedWeights:
    folder.mkdir()
    checkpoint = random_checkpoint(folder, config, quantization, description=description)
    return DescribedWeights(checkpoint, None, description=description)


def runners(config: dict[str, Any], quantization: str, tokens: int, folder: Path) -> tuple[CpuRunner, CpuRunner]:
    """The model without its head, and with it."""
    runtime, blocks = Runtime(), (tokens + _MOST_DRAFTS) // KV_BLOCK + 1
    sizes: dict[str, Any] = {"kv_format": "int16", "max_tokens": tokens, "max_logits": _MOST_DRAFTS + 1}
    sizes["caches"] = CacheSizes({FULL: blocks, WINDOW: blocks, STATE: 2})
    model, whole = describe(config), describe(config, with_prediction_head=True)
    plain = _weights(folder / "plain", config, quantization, model)
    if whole.prediction_head:
        drafting = CpuRunner(_weights(folder / "whole", config, quantization, whole), runtime, **sizes)
    else:
        own = ASSISTANT | {"backbone_hidden_size": model.hidden, "text_config": ASSISTANT_TEXT}
        assistant = _weights(folder / "assistant", own, "int8", describe_assistant(own, model))
        drafting = CpuRunner(plain, runtime, **sizes, assistant=assistant)
    return CpuRunner(plain, runtime, **sizes), drafting


def measure(plain: CpuRunner, drafting: CpuRunner, tokens: int, rounds: int) -> None:
    head, generator = drafting.prediction_head, np.random.default_rng(0)
    assert head
    sequence = Sequence(generator.integers(0, plain.vocab_size, tokens + _MOST_DRAFTS + 2).tolist())
    sequence.use_blocks(range((tokens + _MOST_DRAFTS) // KV_BLOCK + 1))

    def step(runner: CpuRunner, position: int, known: int, drafts: int = 0) -> Any:
        """With the head's keys for all its tokens, as if every draft token were accepted."""
        ids, stores = sequence.tokens[position : position + known + drafts], (Store(known, int(position > 0)),)
        states = runner.run([Span(sequence, position, ids, 1 + drafts, 0 if position else -1, stores)]).hidden_states
        if runner is drafting and head.has_cache:
            head.run([Span(sequence, position, ids, 0)], states)
        return states

    state = step(drafting, 0, tokens)[-1:]
    step(plain, 0, tokens)
    works: dict[str, Callable[[], object]] = {
        "plain": lambda: step(plain, tokens, 1),
        "pass": lambda: head.run([Span(sequence, tokens - 1, array("i", [7]), 1)], state),
        **{str(n): partial(step, drafting, tokens, 1, n) for n in range(_MOST_DRAFTS + 1)},
    }
    steps = _timed(works, 5 * rounds)
    prompts = _timed({"plain": lambda: step(plain, 0, tokens), "head": lambda: step(drafting, 0, tokens)}, rounds)

    print(f"  a plain step after {tokens} tokens: {1000 * statistics.median(steps['plain']):.1f} ms")
    print(f"  reading those tokens with the head: {_ratio(prompts, 'head'):.3f} times as long")
    print(f"  a step that drafts nothing: {_ratio(steps, '0'):.3f} steps")
    print(f"  one pass of the head: {_ratio(steps, 'pass'):.3f} steps")
    for count in range(1, _MOST_DRAFTS + 1):
        cost = _ratio(steps, str(count)) + count * _ratio(steps, "pass")
        print(f"  a step with {count} draft tokens, and their passes: {cost:.2f} steps", flush=True)


def _timed(works: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def _ratio(seconds: dict[str, list[float]], name: str) -> float:
    return statistics.median(own / plain for own, plain in zip(seconds[name], seconds["plain"], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--quantize", choices=("int8", "int4"), default="int8")
    parser.add_argument("--tokens", type=int, default=256, help="of the prompt")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.models:
        print(f"{name}, {args.quantize}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            measure(*runners(MODELS[name], args.quantize, args.tokens, Path(folder)), args.tokens, args.rounds)


if __name__ == "__main__":
    main()
