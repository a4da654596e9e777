"""tsllm against llama-server and OpenVINO GenAI, taking turns in one run. docs/performance.md shows how to use it."""

import argparse
import contextlib
import itertools
import json
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console
from servers import build, llama_server, tsllm_server

from tsllm.bench import report
from tsllm.bench.client import Timing, run_jobs
from tsllm.bench.workloads import STANDARD, WORKLOADS, Job
from tsllm.host import usable_threads

# llama-server gets its best flags for each workload. tsllm runs its defaults for all.
LLAMA_FLAGS = {"chat": ["-np", "16", "-c", "16384"], "policy": ["-np", "1", "-fa", "off"]}

Contestant = Callable[[list[Job], int], list[Timing]]


def run_openvino(python: Path, gguf: Path, jobs: list[Job], clients: int) -> list[Timing]:
    command = [str(python), str(Path(__file__).with_name("openvino_peer.py")), str(gguf), str(clients)]
    output = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Timing(**timing) for timing in json.loads(output.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--weights", nargs="+", default=["int8"], choices=["int8", "int4", "unquantized"])
    parser.add_argument("--runner", help="to force one")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, nargs="+", required=True, help="named like MODEL-Q8_0.gguf")
    parser.add_argument("--llama-flags", help="in place of those for each workload")
    parser.add_argument("--openvino", type=Path, help="a Python with openvino-genai, which gets the first GGUF file")
    parser.add_argument("--workloads", nargs="+", default=STANDARD, choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, nargs="+", default=[3], help="one number, or one for each workload")
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as store, contextlib.ExitStack() as stack:
        ours: dict[str, Contestant] = {}
        for weights in args.weights:
            quantization = None if weights == "unquantized" else weights
            archive = build(args.model, Path(store), quantization=quantization, runner=args.runner)
            target = stack.enter_context(tsllm_server(f"tsllm {weights}", archive))
            ours[target.name] = partial(run_jobs, target, stream=args.stream)
        for name, count in zip(args.workloads, itertools.cycle(args.rounds)):
            flags = args.llama_flags.split() if args.llama_flags else LLAMA_FLAGS.get(name, ["-np", "1"])
            with contextlib.ExitStack() as peers:
                contestants = dict(ours)
                for gguf in args.gguf:
                    label = f"llama-server {gguf.stem.rpartition('-')[2]}"
                    server = llama_server(label, args.llama_server, gguf, ["-t", str(usable_threads()), *flags])
                    contestants[label] = partial(run_jobs, peers.enter_context(server), stream=args.stream)
                if args.openvino:
                    contestants["OpenVINO GenAI"] = partial(run_openvino, args.openvino, args.gguf[0])
                rounds: dict[str, list[list[Timing]]] = {label: [] for label in contestants}
                for _ in range(count):
                    jobs = WORKLOADS[name].jobs(secrets.randbits(64))
                    # Like weights run back to back, so that the machine's load changes least between them.
                    for label in sorted(contestants, key=lambda label: label.endswith(("unquantized", "F16"))):
                        rounds[label].append(contestants[label](jobs, WORKLOADS[name].clients))
            for label, timings in rounds.items():
                results.append(report.summarize(label, name, timings))
                print(name, label, results[-1]["rounds"], file=sys.stderr, flush=True)

    Console(width=120).print(report.table(results))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if args.chart:
        report.draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
