"""The time to the first token of a long prompt: when it is first read, and from prefix_cache_dir after a restart."""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from tsllm import LLM, Output, SamplingParams
from tsllm.utils.sizes import format_size

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, logprobs=5)


class Run(NamedTuple):
    load_seconds: float
    seconds: float
    output: Output


def run(model: str, tokens: int, settings: dict[str, Any]) -> Run:
    """In a new engine, which has nothing in memory."""
    started = time.perf_counter()
    with LLM(model, max_model_len=tokens + 1, **settings) as llm:
        prompt = random.Random(0).choices(range(llm.model.engine.runner.vocab_size), k=tokens)
        loaded = time.perf_counter()
        (output,) = llm.generate(prompt, ONE_TOKEN)
        return Run(loaded - started, time.perf_counter() - loaded, output)


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=8000, help="of the prompt; SmolLM2 has 8,192 positions")
    parser.add_argument("--rounds", type=int, default=3, help="of each kind of restart")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as quantization=int8")
    parser.add_argument("--baseline", action="store_true", help="also read the prompt without prefix_cache_dir")
    args = parser.parse_args()
    settings = dict(each.split("=", 1) for each in args.set)

    def report(name: str, runs: list[Run]) -> None:
        if any(each.output.logprobs != first.output.logprobs for each in runs):
            raise SystemExit(f"{name}: the log-probabilities differ from those of the first read.")
        seconds = statistics.median(each.seconds for each in runs)
        load = statistics.median(each.load_seconds for each in runs)
        cached = min(each.output.num_cached_tokens for each in runs)
        print(f"| {name} | {cached:,} | {seconds:.2f} s | {first.seconds / seconds:.1f} | {load:.1f} s |", flush=True)

    print("| | Cached tokens | First token | Times as fast | Load |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="tsllm-benchmark-", dir=args.folder) as folder:
        on_disk = {"prefix_cache_dir": folder, "prefix_cache_dir_bytes": "1024GiB"} | settings
        first = run(args.model, args.tokens, on_disk)
        report("First read, which writes the files", [first])
        if args.baseline:
            report("Without prefix_cache_dir", [run(args.model, args.tokens, settings)])
        files, cold, warm = [path for path in Path(folder).rglob("*") if path.is_file()], [], []
        for _ in range(args.rounds):
            drop_from_page_cache(files)
            cold.append(run(args.model, args.tokens, on_disk))
            warm.append(run(args.model, args.tokens, on_disk))
        report("After a restart, from the disk", cold)
        report("After a restart, from the page cache", warm)
        print(f"\n{args.tokens:,} tokens take {format_size(sum(path.stat().st_size for path in files))} on disk.")


if __name__ == "__main__":
    main()
