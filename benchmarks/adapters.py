"""The chat workload over several adapters against the same on the base model, through one TorchServe.

It also times the loading and unloading of an adapter, in an engine that is generating.
"""

import argparse
import asyncio
import contextlib
import itertools
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import peft
import transformers
from servers import FORMATS, tsllm_server

from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench.client import Client, Target
from tsllm.bench.workloads import WORKLOADS
from tsllm.engine.thread import EngineThread
from tsllm.settings import Settings

_TARGETS = {"every": "all-linear", "qv": ["q_proj", "v_proj"]}  # the latter is PEFT's default


def save_adapters(model: str, folder: Path, count: int, rank: int) -> dict[str, Path]:
    """In float32, as PEFT saves them. Their values do not matter to the speed."""
    saved: dict[str, Path] = {}
    for kind, modules in _TARGETS.items():
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        tuned = peft.get_peft_model(
            base, peft.LoraConfig(r=rank, target_modules=modules, init_lora_weights=False, lora_alpha=1)
        )
        for name in (f"{kind}{number}" for number in range(count)):
            tuned.save_pretrained(saved.setdefault(name, folder / name))
    return saved


async def tokens_per_second(target: Target, names: list[str]) -> float:
    """The requests take the names in turn."""
    workload = WORKLOADS["chat"]
    jobs = zip(workload.jobs(secrets.randbits(64)), itertools.cycle(names))

    async def one_client(client: Client) -> int:
        return sum([(await client.complete(job, model=name)).output_tokens for job, name in jobs])

    async with Client(target) as client:
        started = time.perf_counter()
        tokens = await asyncio.gather(*(one_client(client) for _ in range(workload.clients)))
        return sum(tokens) / (time.perf_counter() - started)


def switch_seconds(llm: LLM, adapter: Path, rounds: int) -> dict[str, list[float]]:
    """Each load and each unload, beside a stream. The files are in the page cache."""
    model, params = llm.model, SamplingParams(max_tokens=1000, ignore_eos=True)
    seconds: dict[str, list[float]] = {"load": [], "unload": []}
    with contextlib.closing(EngineThread(model.engine)) as thread, thread.reading():
        for _ in range(rounds):
            thread.add([stream := model.input_processor.prepare("Once upon a time", params)])
            started = time.perf_counter()
            model.load_adapter("timed", adapter)
            loaded = time.perf_counter()
            model.unload_adapter("timed")
            seconds["unload"].append(time.perf_counter() - loaded)
            seconds["load"].append(loaded - started)
            thread.abort([stream])
    return seconds


def print_switch_times(model: str, form: str, loras: dict[str, Path], rounds: int) -> None:
    with LLM(model, speculation="none", **FORMATS[form]) as llm:
        for kind in _TARGETS:
            for action, seconds in switch_seconds(llm, loras[f"{kind}0"], rounds).items():
                spread = f"{1000 * min(seconds):.0f} to {1000 * max(seconds):.0f}"
                print(f"{form:12} {kind:6} {action:6} {1000 * statistics.median(seconds):4.0f} ms ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=["unquantized", "int8"], choices=FORMATS)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-loading", action="store_true", help="Time only the loads and unloads.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        loras = save_adapters(given.model, folder := Path(name), given.adapters, given.rank)
        mixes = {"base": ["llm"]} | {kind: [name for name in loras if name.startswith(kind)] for kind in _TARGETS}
        for form in given.formats:
            print_switch_times(given.model, form, loras, given.rounds)
            if given.only_loading:
                continue
            settings = Settings.parse(FORMATS[form], {"lora_modules": loras})
            archive = Archive(
                Build(Recipe(given.model, "llm", store=folder / form, zipped=False, settings=settings)).write()
            )
            with tsllm_server("tsllm", archive) as target:
                asyncio.run(tokens_per_second(target, list(loras)))
                rounds = [
                    {kind: asyncio.run(tokens_per_second(target, names)) for kind, names in mixes.items()}
                    for _ in range(given.rounds)
                ]
            for kind in mixes:
                shares = sorted(each[kind] / each["base"] for each in rounds)
                share = f"{statistics.median(shares):.2f} of the base ({shares[0]:.2f} to {shares[-1]:.2f})"
                print(f"{form:12} {kind:6} {statistics.median(each[kind] for each in rounds):6.0f} tokens/s, {share}")


if __name__ == "__main__":
    main()
