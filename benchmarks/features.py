"""What sampling, speculation, long prompts, crowding and start-up cost. Each ratio is from runs that take turns."""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from servers import build, tsllm_serve, tsllm_server

from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench import report
from tsllm.bench.client import Client, Target, Timing, run_jobs
from tsllm.bench.quality import PROSE
from tsllm.bench.workloads import WORKLOADS, Job, Workload
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.native.runtime import Runtime
from tsllm.torchserve.config import ServerConfig

PLAIN: dict[str, Any] = {"speculation": "none"}  # so that a token is a step
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "ignore_eos": True}
PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.3}
_SUBJECTS = ("a lighthouse", "two rival bakers", "a lost map", "the last train home", "a robot who paints")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speed_ratio(work: Callable[[], object], baseline: Callable[[], object], rounds: int) -> str:
    return f"{statistics.median(seconds(baseline) / seconds(work) for _ in range(rounds)):.2f}x"


def _share_of_bandwidth(name: str, archive: Archive, tokens: int) -> None:
    runtime, runs = Runtime(), []
    size = (archive.path / "model/model.safetensors").stat().st_size
    with tsllm_server("tsllm", archive) as target:
        for _round in range(7):
            ceiling = runtime.read_bandwidth(1 << 29)
            (timing,) = run_jobs(target, [Job("Once upon a time", tokens)], 1, stream=False)
            speed = tokens / (timing.finished - timing.sent)
            runs.append((speed * size / ceiling, speed, ceiling))
    share, speed, ceiling = statistics.median_low(runs)
    print(f"one stream, {name}: {speed:.0f} tokens/s, {share:.0%} of {ceiling / 1e9:.1f} GB/s")


def bandwidth(model: str, store: Path) -> None:
    for quantization in ("int8", None):
        _share_of_bandwidth(quantization or "unquantized", build(model, store, quantization=quantization, **PLAIN), 64)


def stories(model: str, store: Path) -> None:
    """Random weights in the shape of llama2.c's stories15M, with the model's tokenizer."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 288, "intermediate_size": 768, "num_hidden_layers": 6, "num_attention_heads": 6}
    config = LlamaConfig(**sizes, vocab_size=32000, max_position_embeddings=256, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(store / "stories")
    shutil.copy(find_checkpoint(model).folder / "tokenizer.json", store / "stories")
    archive = build(str(store / "stories"), store, quantization="int8", **PLAIN)
    _share_of_bandwidth("the stories15M shape in int8", archive, 248)


def sampling(model: str, store: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    # Random weights give a flat distribution, which is the hard case for top_p.
    config = AutoConfig.from_pretrained(model, vocab_size=150_000)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(store / "wide")
    for name, source in (("the model's vocabulary", model), ("150,000 tokens", store / "wide")):
        with LLM(source, quantization="int8", **PLAIN) as llm:

            def generate(options: dict[str, Any], llm: LLM = llm) -> Callable[[], object]:
                return lambda: llm.generate([[100 + i] for i in range(16)], SamplingParams(max_tokens=12, **options))

            print(f"sampled over greedy, {name}: {speed_ratio(generate(SAMPLED | PENALTIES), generate(GREEDY), 15)}")


def speculation(model: str, store: Path) -> None:
    passage = PROSE.read_text().split("\n\n")[1]
    edit = (
        f"Original:\n{passage.replace('flavour', 'flavuor')}\n\nThe same text with the spelling corrected:\nBread rises"
    )
    archive = build(model, store, quantization="int8").path
    with LLM(archive, speculation="none") as plain, LLM(archive) as auto:

        def requests(count: int) -> list[list[int]]:
            texts = (f"Write a story about {_SUBJECTS[i % len(_SUBJECTS)]}, part {i + 1}." for i in range(count))
            return [plain.encode_chat([{"role": "user", "content": text}]) for text in texts]

        sampled = SamplingParams(max_tokens=128, seed=1, **SAMPLED)
        tasks: dict[str, tuple[list[list[Any]], SamplingParams]] = {  # the prompts of each round, and the options
            "editing": ([[edit]] * 5, SamplingParams(max_tokens=100, **GREEDY)),
            "open-ended writing, one stream": ([[each] for each in requests(11)], sampled),
            "open-ended writing, 4 streams": ([requests(4)] * 7, replace(sampled, max_tokens=64)),
            "open-ended writing, 16 streams": ([requests(16)] * 7, replace(sampled, max_tokens=32)),
        }
        for name, (rounds, params) in tasks.items():
            ratios = [_speed_with_same_tokens(auto, plain, each, params, turn) for turn, each in enumerate(rounds)]
            spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
            print(f"speculation auto over none, {name}: {statistics.median(ratios):.2f}x, {spread}")


def _speed_with_same_tokens(llm: LLM, baseline: LLM, prompts: list[Any], params: SamplingParams, turn: int) -> float:
    taken, tokens = {}, {}
    for each in (llm, baseline)[:: (-1) ** turn]:
        start = time.perf_counter()
        tokens[each] = [output.token_ids for output in each.generate(prompts, params)]
        taken[each] = time.perf_counter() - start
    if tokens[llm] != tokens[baseline]:
        raise SystemExit("speculation changed the output")
    return taken[baseline] / taken[llm]


def crowding(model: str, store: Path) -> None:
    archive = build(model, store, quantization="int8", **PLAIN).path
    params = SamplingParams(max_tokens=32, **GREEDY)
    cores = Runtime().threads
    with LLM(archive) as llm, LLM(archive) as other, LLM(archive, num_threads=4 * cores) as crowded:

        def alone() -> None:
            llm.generate("Hello", params)

        def both() -> None:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda each: each.generate("Hello", params), (llm, other)))

        print(f"four threads a core over one: {speed_ratio(lambda: crowded.generate('Hello', params), alone, 9)}")
        print(f"two engines on the same cores, each over one alone: {speed_ratio(both, alone, 9)}")

        def beside_hogs() -> float:
            hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
            try:
                return seconds(alone)
            finally:
                for hog in hogs:
                    hog.kill()
                    hog.wait()

        ratio = statistics.median(seconds(alone) / beside_hogs() for _ in range(5))
        print(f"beside a busy process on every core, over alone: {ratio:.2f}x")


async def _stream_beside_long_prompt(target: Target) -> None:
    async with Client(target) as client:
        streams = [asyncio.create_task(client.complete(Job(f"Story {i}", 100))) for i in range(4)]
        await asyncio.sleep(0.3)
        long = await client.complete(Workload(1, 1, (4096, 4096), (1, 1), "").jobs(secrets.randbits(32))[0])
        gaps = [gap for stream in streams for gap in report.gaps(await stream)]
    print(
        f"4 streams beside 4,096 tokens read in {long.finished - long.sent:.1f} s: gaps {report.percentiles(gaps)} ms"
    )


def serving(model: str, store: Path) -> None:
    with tsllm_server("tsllm", build(model, store, quantization="int8", **PLAIN)) as target:
        family = psutil.Process().children(recursive=True)
        worker = next(process for process in family if "model_service_worker" in " ".join(process.cmdline()))

        def peak() -> str:
            status = Path(f"/proc/{worker.pid}/status").read_text()
            return f"{int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e6:.0f} MB"

        print(f"worker's peak after loading: {peak()}")
        for words in (1024, 2048, 4096):
            run_jobs(target, Workload(1, 1, (words, words), (1, 1), "").jobs(words), 1, stream=False)
            print(f"after a further prompt of {words} tokens: {peak()}")
        asyncio.run(_stream_beside_long_prompt(target))
        run_jobs(target, WORKLOADS["chat"].jobs(0), 16, stream=True)
        print(f"after that and the chat workload: {peak()}")
        time.sleep(2)
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(10)
        print(f"idle, JVM and worker: {(sum(sum(p.cpu_times()[:2]) for p in family) - before) / 10:.1%} of a core")


def gateway(model: str, store: Path) -> None:
    archive = build(model, store, quantization="int8", **PLAIN)
    with tsllm_server("stock", archive) as stock, tsllm_serve(archive) as (through, _):

        def both(jobs: list[Job], clients: int, order: int) -> list[list[Timing]]:
            timings = {target: run_jobs(target, jobs, clients, stream=True) for target in (stock, through)[::order]}
            return [timings[stock], timings[through]]

        for name, rounds in (("single", 8), ("chat", 9)):
            pairs = [both(WORKLOADS[name].jobs(seed), WORKLOADS[name].clients, (-1) ** seed) for seed in range(rounds)]
            spans = [[max(t.finished for t in run) - min(t.sent for t in run) for run in pair] for pair in pairs]
            print(f"{name}, streamed, gateway over stock: {statistics.median(a / b for a, b in spans):.3f}x")
        pairs = [both([Job(f"Story {seed} {i}", 2) for i in range(50)], 1, (-1) ** seed) for seed in range(8)]
        firsts = [[t.arrivals[0] - t.sent for pair in pairs for t in pair[side] if t.arrivals] for side in (0, 1)]
        print(
            "first token, stock and gateway: {:.1f} and {:.1f} ms".format(
                *(1000 * statistics.median(x) for x in firsts)
            )
        )


def _time_to_first_token(store: Path, archive: str) -> float:
    config = ServerConfig.load(None).on_free_ports(always=True)
    config.write(store / "config.properties")
    torchserve = str(Path(sys.executable).with_name("torchserve"))
    options = f"--start --ncs --ts-config config.properties --model-store . --models llm={archive}".split()
    request = urllib.request.Request(
        f"{config.url('inference_address')}/predictions/llm", b'{"prompt": "Hi", "max_tokens": 1}'
    )
    request.add_header("Content-Type", "application/json")
    private: dict[str, Any] = {"cwd": store, "env": os.environ | {"TMPDIR": str(store), "TEMP": str(store)}}
    start = time.perf_counter()
    subprocess.run([torchserve, *options], stdout=subprocess.DEVNULL, check=True, **private)
    try:
        while time.perf_counter() - start < 120:
            with contextlib.suppress(OSError, ValueError):
                key = json.loads((store / "key_file.json").read_text())["inference"]["key"]
                request.add_header("Authorization", f"Bearer {key}")
                urllib.request.urlopen(request, timeout=120).read()
                return time.perf_counter() - start
            time.sleep(0.05)
        raise SystemExit(f"{archive} did not answer")
    finally:
        subprocess.run([torchserve, "--stop", "--foreground"], stdout=subprocess.DEVNULL, check=True, **private)


def start(model: str, store: Path) -> None:
    job = Build(Recipe(model, "ours", store=store))
    job.write()
    files = ",".join(str(path) for path in job.checkpoint.folder.iterdir() if path.is_file())
    handler = Path(__file__).with_name("transformers_handler.py")
    archiver = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", "plain", "-v", "1.0"]
    options = ["--handler", handler, "--extra-files", files, "--archive-format", "zip-store", "--export-path", store]
    subprocess.run([*map(str, archiver), *map(str, options)], check=True)
    ours, plain = zip(
        *([_time_to_first_token(store, f"{name}.mar") for name in ("ours", "plain")] for _ in range(3)), strict=True
    )
    print(
        f"start to first token: {statistics.median(ours):.1f} s; transformers handler: {statistics.median(plain):.1f} s"
    )


def main() -> None:
    parts = {
        part.__name__: part for part in (bandwidth, stories, sampling, speculation, crowding, serving, gateway, start)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--only", nargs="+", default=list(parts), choices=parts)
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as store:
            parts[name](args.model, Path(store))


if __name__ == "__main__":
    main()
