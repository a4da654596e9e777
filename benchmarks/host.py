"""What the host could keep up with, if a GPU took no time: a step of 256 sequences, and 256 streams over HTTP."""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from free_handler import STREAMS, free_model
from servers import tsllm_serve

from tsllm import SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench.client import Target
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.engine.stats import Stats
from tsllm.platform.collector import calm_the_collector
from tsllm.settings import Settings

_NEW_TOKENS = 512


def step_milliseconds(model: str, settings: Settings) -> list[float]:
    """Scheduling, packing, the sampler's requests, detokenizing and metrics; not the calls into the GPU's driver."""
    loaded, chance = free_model(find_checkpoint(model), settings), random.Random(0)
    engine, times = loaded.engine, []
    engine.stats = Stats()
    for _ in range(STREAMS):
        prompt = chance.choices(range(1000, 20000), k=chance.randint(32, 1000))
        params = SamplingParams(max_tokens=_NEW_TOKENS, temperature=0.7, top_p=0.9, ignore_eos=True)
        engine.add(loaded.input_processor.prepare(prompt, params))
    calm_the_collector()  # as a worker does
    while engine.busy:
        started = time.perf_counter()
        if len(engine.step()) == STREAMS:
            times.append(1000 * (time.perf_counter() - started))
    return times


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
    parser.add_argument("--rounds", type=int, default=7, help="over HTTP")
    given = parser.parse_args()
    settings = Settings.parse({"max_num_seqs": STREAMS, "max_model_len": 2048})
    times = step_milliseconds(given.model, settings)
    median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(f"a step of {STREAMS} sequences: {median:.2f} ms, and {slow:.2f} ms at the 95th percentile", flush=True)
    if not given.rounds:
        return
    with tempfile.TemporaryDirectory() as store:
        handler = str(Path(__file__).with_name("free_handler.py"))
        recipe = Recipe(given.model, "free", store=Path(store), zipped=False, handler=handler, settings=settings)
        with tsllm_serve(Archive(Build(recipe).write())) as (target, _):
            rates = [asyncio.run(streamed_rate(target)) for _ in range(2 + given.rounds)][2:]  # the JVM compiles
    print(f"{STREAMS} streams through tsllm serve: {statistics.median(rates):.0f} tokens/s")


if __name__ == "__main__":
    main()
