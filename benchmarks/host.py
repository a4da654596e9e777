"""What the host could keep up with, if a GPU took no time: a step of 256 sequences, and 256 streams over HTTP.

A step is timed with each kind of sampling option on all 256 sequences. Its CPU time is that of all threads.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import torch
from free_handler import STREAMS, free_model
from host_workloads import SCHEMAS, instance, prose, small_checkpoint
from servers import tsllm_serve

from tsllm import SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench.client import Target
from tsllm.engine.stats import Stats
from tsllm.loading.loaded_model import LoadedModel
from tsllm.platform.collector import calm_the_collector
from tsllm.sampling.base import SampleRow
from tsllm.sampling.gpu_sampler import GpuSampler
from tsllm.settings import Settings
from tsllm.structured.grammar import GrammarCompiler
from tsllm.structured.reply_constraint import ReplyConstraint, ReplyRules

_NEW_TOKENS, _MOST_STEPS = 512, 256
_SHORT, _LONG = (32, 1000), (4000, 8000)  # tokens in a prompt
_IDS = range(1000, 20000)
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.3}


def _logit_bias(chance: random.Random) -> dict[str, Any]:
    return {"logit_bias": {token: chance.uniform(-5, 5) for token in chance.sample(_IDS, 300)}}  # OpenAI's limit


class Case(NamedTuple):
    options: Callable[[random.Random], dict[str, Any]] = lambda chance: {}  # of one request
    prompt: tuple[int, int] = _SHORT
    schemas: int = 0  # different ones among the requests


CASES = {
    "plain": Case(),
    "plain-long": Case(prompt=_LONG),
    "penalties": Case(lambda chance: _PENALTIES),
    "penalties-long": Case(lambda chance: _PENALTIES, _LONG),
    "logit_bias": Case(_logit_bias),
    "min_tokens": Case(lambda chance: {"min_tokens": 2 * _NEW_TOKENS}),
    "bad_words": Case(lambda chance: {"bad_words": [prose(chance, chance.randint(1, 2)) for _ in range(50)]}),
    "allowed_token_ids": Case(lambda chance: {"allowed_token_ids": chance.sample(_IDS, 1000)}),
    "logprobs": Case(lambda chance: {"logprobs": 5}),
    "json": Case(schemas=len(SCHEMAS)),
    "json-distinct": Case(schemas=STREAMS),
    "together": Case(lambda chance: _PENALTIES | _logit_bias(chance) | {"min_tokens": 99}, schemas=len(SCHEMAS)),
}


class ScriptedSampler(GpuSampler):
    """After all its work, it gives each request the next token of a reply that was written beforehand."""

    replies: dict[int, list[int]]

    def _draw(self, logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
        tokens = super()._draw(logits, sample_rows)
        tokens.numpy()[:] = [self.replies[row.generation.number].pop() for row in sample_rows]
        return tokens


def add_requests(loaded: LoadedModel, grammars: GrammarCompiler, case: Case) -> dict[int, list[int]]:
    """Returns each one's reply, with its last token first. A schema is enforced as it is for a chat."""
    inputs, chance, replies = loaded.input_processor, random.Random(0), {}
    tokenizer = inputs.require_tokenizer()
    assert loaded.chat_format
    schemas = [SCHEMAS[number % len(SCHEMAS)] | {"title": f"Reply {number}"} for number in range(case.schemas)]
    formats = [grammars.json_schema(schema, "schema") for schema in schemas]
    for number in range(STREAMS):
        constraint, text = None, prose(chance, 2 * _NEW_TOKENS)
        if schemas:
            rules = ReplyRules(loaded.chat_format.dialect.thinking, False, False, None, formats[number % len(formats)])
            constraint = ReplyConstraint(rules, grammars, tokenizer)
            text = json.dumps(instance(schemas[number % len(schemas)], chance, 30), ensure_ascii=False)
        params = SamplingParams(max_tokens=2 * _NEW_TOKENS, temperature=0.7, top_p=0.9, **case.options(chance))
        prompt = chance.choices(_IDS, k=chance.randint(*case.prompt))
        loaded.engine.add(generation := inputs.prepare(prompt, params, constraint=constraint))
        replies[generation.number] = tokenizer.encode(text, add_special_tokens=False)[::-1]
    return replies


def step_milliseconds(loaded: LoadedModel, steps: int) -> tuple[list[float], list[float]]:
    """The wall times and the CPU times of steps in which every request gets a token."""
    engine, wall, cpu = loaded.engine, list[float](), list[float]()
    engine.stats = Stats()
    calm_the_collector()  # as a worker does
    while len(wall) < steps:
        started, used = time.perf_counter(), time.process_time()
        updated = engine.step()
        if len(updated) == STREAMS:
            wall.append(1000 * (time.perf_counter() - started))
            cpu.append(1000 * (time.process_time() - used))
        for generation in updated:
            if generation.finish_reason:
                raise SystemExit(f"A request ended early: {generation.error or generation.finish_reason}")
            generation.take()
    engine.abort_all()
    return wall, cpu


def time_steps(model: str, vocab_size: int, names: list[str], steps: int) -> None:
    """Scheduling, packing, grammars, the sampler's inputs, detokenizing and metrics; no calls into a GPU's driver."""
    settings = Settings.parse({"max_num_seqs": STREAMS, "max_model_len": _LONG[1] + 2 * _NEW_TOKENS})
    with tempfile.TemporaryDirectory() as folder:
        sampler = ScriptedSampler()
        loaded = free_model(small_checkpoint(Path(folder), model, vocab_size), settings, sampler=sampler)
        inputs = loaded.input_processor
        grammars = GrammarCompiler(inputs.require_tokenizer(), inputs.vocab_size, inputs.defaults.eos_token_ids)
        print(f"A step of {STREAMS} sequences with {inputs.vocab_size} tokens in the vocabulary, in ms:")
        print(f"{'':18} {'median':>8} {'95th':>8} {'CPU median':>11} {'CPU mean':>9}")
        for name in names:
            sampler.replies = add_requests(loaded, grammars, CASES[name])
            wall, cpu = step_milliseconds(loaded, steps)
            times = f"{statistics.median(wall):8.2f} {statistics.quantiles(wall, n=20)[-1]:8.2f}"
            print(f"{name:18} {times} {statistics.median(cpu):11.2f} {statistics.mean(cpu):9.2f}", flush=True)


async def streamed_rate(target: Target) -> float:
    """The client only counts what it gets, since it shares the cores."""

    async def stream(session: aiohttp.ClientSession, number: int) -> int:
        body = {"prompt": f"Story {number}:", "max_tokens": _NEW_TOKENS, "ignore_eos": True, "stream": True}
        body |= {"model": target.model, "stream_options": {"include_usage": True}}
        async with session.post(f"{target.url}/completions", json=body, raise_for_status=True) as response:
            *_, usage, _ = (await response.read()).rstrip().rsplit(b"\n\n", 2)
        return int(json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started = time.perf_counter()
        counts = await asyncio.gather(*(stream(session, number) for number in range(STREAMS)))
        return sum(counts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--vocab-size", type=int, default=151_936, help="to which a smaller tokenizer is grown")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=_MOST_STEPS, help=f"of each case, from 2 to {_MOST_STEPS}")
    parser.add_argument("--rounds", type=int, default=7, help="over HTTP")
    given = parser.parse_args()
    if not 2 <= given.steps <= _MOST_STEPS:
        parser.error(f"--steps must be from 2 to {_MOST_STEPS}, since the replies last no longer")
    if given.cases:
        time_steps(given.model, given.vocab_size, given.cases, given.steps)
    if not given.rounds:
        return
    settings = Settings.parse({"max_num_seqs": STREAMS, "max_model_len": 2048})
    with tempfile.TemporaryDirectory() as store:
        handler = str(Path(__file__).with_name("free_handler.py"))
        recipe = Recipe(given.model, "free", store=Path(store), zipped=False, handler=handler, settings=settings)
        with tsllm_serve(Archive(Build(recipe).write())) as (target, _):
            rates = [asyncio.run(streamed_rate(target)) for _ in range(2 + given.rounds)][2:]  # the JVM compiles
    print(f"{STREAMS} streams through tsllm serve: {statistics.median(rates):.0f} tokens/s")


if __name__ == "__main__":
    main()
