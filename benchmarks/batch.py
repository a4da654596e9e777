"""`tsllm batch`: its rate against the server's, its memory as the input grows, and two Ray nodes against one."""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from random_model import random_checkpoint
from ray_cluster import ray_cluster
from servers import FORMATS, build, tsllm_serve

from tsllm.archive.reader import Archive
from tsllm.bench.client import run_jobs
from tsllm.bench.workloads import WORKLOADS, Job, Workload
from tsllm.checkpoints.formats.safetensors import TensorType, encode_header
from tsllm.checkpoints.hub.sources import find_checkpoint

POLICIES = 8
TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": True}


class Run(NamedTuple):
    seconds: float  # of the whole command
    answering_seconds: float  # as it reports them, which on one host leaves out the start and the load
    peak_bytes: int
    cached_share: float  # of the prompts' tokens


def run_batch(archive: Archive, jobs: Iterable[Job], *flags: str, env: dict[str, str] | None = None) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source, output, wanted = Path(folder, "in.jsonl"), Path(folder, "out.jsonl"), 0
        with source.open("w") as file:
            for index, job in enumerate(jobs):
                body = {"prompt": job.prompt, "max_tokens": job.new_tokens, "ignore_eos": True, "temperature": 0}
                print(json.dumps({"custom_id": index, "url": "/v1/completions", "body": body}), file=file)
                wanted += job.new_tokens
        command = [sys.executable, "-m", "tsllm", "batch", str(archive.path), "-i", str(source), "-o", str(output)]
        started, peak = time.perf_counter(), 0
        with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*command, *flags], stderr=log, env=env) as process:
            while process.poll() is None:  # rusage would count this process's memory too, from before the exec
                found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = int(found[1]) << 10 if found else peak
                time.sleep(0.05)
            seconds = time.perf_counter() - started
            log.seek(0)
            if not (summary := re.search(r" 0 failed\. This run answered .* in ([\d,.]+) s", text := log.read())):
                raise SystemExit(text)
        prompt_tokens = cached = 0
        with output.open() as results:
            for usage in (json.loads(line)["response"]["body"]["usage"] for line in results):
                wanted -= usage["completion_tokens"]
                prompt_tokens += usage["prompt_tokens"]
                cached += usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        if wanted:
            raise SystemExit(f"The results lack {wanted} tokens.")
        return Run(seconds, float(summary[1].replace(",", "")), peak, cached / prompt_tokens)


def policy(archive: Archive, args: argparse.Namespace) -> None:
    """Each side starts with an empty cache, and its time leaves out its start."""
    count = args.lines or 256
    workload = replace(WORKLOADS["policy"], requests=max(1, count // POLICIES))

    def shuffled(first_seed: int) -> list[Job]:
        jobs = [job for seed in range(POLICIES) for job in workload.jobs(first_seed + seed)]
        return random.Random(0).sample(jobs, len(jobs))

    jobs = shuffled(0)
    run = run_batch(archive, jobs)
    rate = len(jobs) / run.answering_seconds
    print(f"tsllm batch: {rate:.2f} requests/s, {run.cached_share:.1%} cached; {run.seconds:.1f} s with its start")
    for clients in args.clients:
        with tsllm_serve(archive) as (target, _):
            timings = run_jobs(target, jobs, clients, stream=False)
        served = len(jobs) / (max(each.finished for each in timings) - min(each.sent for each in timings))
        print(f"tsllm serve, {clients} clients: {served:.2f} requests/s. Batch is {rate / served:.2f} times that.")


def memory(archive: Archive, args: argparse.Namespace) -> None:
    """Every prompt is new, so the prefix cache is held to a size that both jobs fill."""
    small, peaks = args.lines or 10_000, []
    for count in (small, 10 * small):
        jobs = Workload(1, count, (8, 24), (1, 1), "").jobs(0)
        run = run_batch(archive, jobs, "--set", "prefix_cache_bytes=1MiB")
        peaks.append(run.peak_bytes)
        print(f"{count:,} lines: a peak of {run.peak_bytes / 2**20:.1f} MiB, in {run.seconds:.1f} s", flush=True)
    print(f"The larger job takes {peaks[1] / peaks[0]:.3f} times the memory.")


def ray(archive: Archive, args: argparse.Namespace) -> None:
    """Each node has a core to itself. A job of one token for each node gives the time that any job takes to start."""
    count, runs = args.lines or 1536, []
    workload = Workload(1, count, (32, 64), (24, 40), "")
    with ray_cluster() as cluster:
        for nodes, core in enumerate(sorted(os.sched_getaffinity(0))[:2], 1):
            cluster.add_node(core)
            flags = "--ray-address", cluster.address
            if nodes == 1:  # a cluster's first job also starts Ray Data's own actors, which then stay
                run_batch(archive, [Job("Hello", 1)], *flags, env=cluster.environment)
            start = run_batch(archive, [Job("Hello", 1)] * nodes, *flags, env=cluster.environment).seconds
            whole = run_batch(archive, workload.jobs(0), *flags, env=cluster.environment).seconds
            runs.append((whole, whole - start))
            print(f"Nodes: {nodes}. {count} lines in {whole:.1f} s, of which the start takes {start:.1f} s", flush=True)
    whole_ratio, ratio = (one / two for one, two in zip(*runs, strict=True))
    print(f"Two nodes give {ratio:.2f} times the rate of one, and {whole_ratio:.2f} times with the start.")


def save_tiny_model(folder: Path, tokenizer_of: str) -> str:
    """Random weights, with the other model's tokenizer."""
    folder.mkdir()
    donor = find_checkpoint(tokenizer_of, download_weights=False)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(donor.folder / name, folder / name)
    tensors = random_checkpoint(folder, TINY | {"vocab_size": donor.config["vocab_size"]}).tensors
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header({name: TensorType(each.dtype, each.shape) for name, each in tensors.items()}))
        file.writelines(each.read(0, each.shape[0]).tobytes() for each in tensors.values())
    return str(folder)


def main() -> None:
    figures = {each.__name__: each for each in (policy, memory, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument(
        "--lines", type=int, help="by default 256 for policy, 1,536 for ray, and 10,000 for memory's smaller job"
    )
    parser.add_argument("--clients", type=int, nargs="+", default=[8, 64], help="of the server; a run for each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        model = save_tiny_model(Path(store, "tiny"), args.model) if args.figure == "memory" else args.model
        figures[args.figure](build(model, Path(store), **FORMATS[args.format]), args)


if __name__ == "__main__":
    main()
