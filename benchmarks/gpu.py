"""The engine on a GPU, with random weights of published shapes. Needs no download and no native library."""

import argparse
import contextlib
import functools
import json
import logging
import math
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from random_model import random_checkpoint
from shapes import SHAPES

from tsllm import LLM, SamplingParams
from tsllm.bench.workloads import WORKLOADS
from tsllm.platform.collector import calm_the_collector

_LLAMA, _GEMMA = "Llama-3.1-8B", "Gemma-4-26B-A4B"
_STREAM_TOKENS = 256
say = functools.partial(print, flush=True)


def read_bandwidth(device: str) -> float:
    """Bytes a second, of one pass over 4 GiB."""
    data, rates = torch.ones(1 << 30, device=device), []
    for _ in range(9):
        start = time.perf_counter()
        data.sum().item()
        rates.append(data.nbytes / (time.perf_counter() - start))
    return float(statistics.median(rates))


class Bench:
    """One model on the GPU. Any fallback is an error, so that no figure is of another path."""

    def __init__(self, given: argparse.Namespace, name: str, form: str | None = None, **settings: Any) -> None:
        self.name, self._given = f"{name}, {form or 'bfloat16'}", given
        self.bandwidth = read_bandwidth(given.device)
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = random_checkpoint(Path(folder), SHAPES[name] | given.shape, form)
            self._llm = LLM(checkpoint, device=given.device, allow_fallbacks=False, **settings | given.settings)
        calm_the_collector()  # as a worker does
        has_head = any(key.startswith("lm_head") for key in checkpoint.tensors)
        read = (tensor for key, tensor in checkpoint.tensors.items() if not (has_head and "embed_tokens" in key))
        self.step_seconds = sum(tensor.nbytes for tensor in read) / self.bandwidth  # to read each weight once

    def prompt(self, length: int) -> list[int]:
        return random.choices(range(self._llm.model.input_processor.vocab_size), k=length)

    def seconds(self, prompts: list[list[int]], new_tokens: list[int]) -> float:
        start = time.perf_counter()
        self._llm.generate(prompts, [SamplingParams(max_tokens=new, ignore_eos=True) for new in new_tokens])
        return time.perf_counter() - start

    @contextlib.contextmanager
    def profile(self, title: str) -> Iterator[None]:
        """Prints the ten costliest kernels, and how much of the time the GPU worked."""
        on_device = torch.cuda.is_available()
        activity = torch.profiler.ProfilerActivity.CUDA if on_device else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profiler:
            start = time.perf_counter()
            yield
            microseconds = 1e6 * (time.perf_counter() - start)
        events = profiler.key_averages()
        costs = [(each.self_device_time_total if on_device else each.self_cpu_time_total, each) for each in events]
        say(f"  {title}: kernels ran for {sum(cost for cost, _ in costs) / microseconds:.0%} of the time")
        for cost, event in sorted(costs, key=lambda pair: -pair[0])[:10]:
            say(f"  {cost / microseconds:6.1%} {event.count:7} x {cost / event.count:8.1f} us  {event.key[:90]}")

    def one_stream(self) -> None:
        tokens = self._given.stream_tokens
        each = statistics.median(self.seconds([self.prompt(32)], [tokens]) for _ in range(3)) / tokens
        share = f"{self.step_seconds / each:.0%} of the GPU's {self.bandwidth / 1e9:.0f} GB/s"
        say(f"FIGURE {self.name}, one stream: {1000 * each:.2f} ms a token, {share}")
        with self.profile("one stream"):
            self.seconds([self.prompt(32)], [min(32, tokens)])

    def chats(self, count: int) -> tuple[list[list[int]], list[int]]:
        """Both lengths have a mean of about 210, and a long tail."""
        lengths = [min(self._given.longest, math.ceil(random.lognormvariate(5, 0.9))) for _ in range(2 * count)]
        return [self.prompt(length) for length in lengths[:count]], lengths[count:]


def throughput(given: argparse.Namespace) -> None:
    bench = Bench(given, _LLAMA, max_num_seqs=1024, max_model_len=2048, max_num_batched_tokens=8192)
    bench.one_stream()
    prompts, new_tokens = bench.chats(given.prompts)
    rate = sum(new_tokens) / bench.seconds(prompts, new_tokens)
    say(f"FIGURE {bench.name}, {given.prompts} chat prompts at once: {rate:.0f} output tokens/s")
    prompts, new_tokens = bench.chats(given.prompts // 2)
    with bench.profile(f"{len(prompts)} prompts and up to 64 tokens of each reply"):
        bench.seconds(prompts, [min(64, count) for count in new_tokens])


def quantized(form: str, given: argparse.Namespace) -> None:
    Bench(given, _LLAMA, form, max_num_seqs=16, max_model_len=2048, max_num_batched_tokens=512).one_stream()


def policy(given: argparse.Namespace) -> None:
    """The limit is one pass over the weights for each round of the clients, whose tokens reach nearly every expert."""
    bench, load = (
        Bench(given, _GEMMA, max_num_seqs=16, max_model_len=2048, max_num_batched_tokens=2048),
        WORKLOADS["policy"],
    )
    shared = bench.prompt(min(load.shared_words, given.longest))

    def one_round() -> float:
        prompts = [shared + bench.prompt(random.randint(*load.prompt_words)) for _ in range(load.clients)]
        return bench.seconds(prompts, [1] * load.clients)

    seconds = statistics.median(one_round() for _ in range(1 + load.requests // load.clients))
    share = f"{bench.step_seconds / seconds:.0%} of the GPU's limit"
    say(f"FIGURE {bench.name}, policy: {load.clients / seconds:.0f} requests/s, {share}")
    with bench.profile("policy"):
        one_round()


PARTS = {"throughput": throughput, "policy": policy}
PARTS |= {form: functools.partial(quantized, form) for form in ("int4", "int8", "fp8")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="throughput", choices=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--longest", type=int, default=1024, help="of the prompts, and of the replies")
    parser.add_argument("--stream-tokens", type=int, default=_STREAM_TOKENS)
    parser.add_argument("--shape", type=json.loads, default={}, help="changes to config.json, as JSON")
    parser.add_argument("--settings", type=json.loads, default={}, help="as JSON")
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    random.seed(0)
    PARTS[given.part](given)


if __name__ == "__main__":
    main()
