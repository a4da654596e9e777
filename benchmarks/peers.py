"""tsllm against llama.cpp, ik_llama.cpp and OpenVINO GenAI, taking turns in one run. See docs/performance.md."""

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

from tsllm.archive.reader import Archive, is_archive
from tsllm.bench import report
from tsllm.bench.client import Timing, run_jobs
from tsllm.bench.workloads import STANDARD, WORKLOADS, Job
from tsllm.host import usable_threads

# The GGUF type that each of our formats is compared with.
_COUNTERPARTS = {"int8": "Q8_0", "int4": "Q4_0", "unquantized": "F16"}

Contestant = Callable[[list[Job], int], list[Timing]]


def llama_flags(workload: str, gguf_type: str) -> list[str]:
    """A peer gets the best flags that are known for each workload. tsllm runs its defaults for all."""
    return ["-np", "16", "-c", "6144"] if workload == "chat" else ["-np", "1", "-c", _context(workload)]


def ik_flags(workload: str, gguf_type: str) -> list[str]:
    slots = ["-np", "4", "-c", "2048"] if workload == "chat" else ["-np", "1", "-c", _context(workload)]
    cache = [] if gguf_type == "F16" else ["-ctk", "q8_0", "-ctv", "q8_0"]
    return ["-fa", "on", "-rtr", "-cram", "0", *slots, *cache]


def _context(workload: str) -> str:
    return "8192" if workload == "long" else "4096"


def print_leads(rates: dict[tuple[str, str], float]) -> None:
    """tsllm over the fastest peer with like weights. `rates` are by workload and contestant."""
    for (workload, label), rate in rates.items():
        if label.startswith("tsllm "):
            like = _COUNTERPARTS[label.split()[1]]
            peers = {peer: each for (name, peer), each in rates.items() if name == workload and peer.endswith(like)}
            if peers:
                best = max(peers, key=peers.__getitem__)
                print(f"{workload}: {label} is {rate / peers[best]:.2f} times {best}")


def run_openvino(python: Path, gguf: Path, jobs: list[Job], clients: int) -> list[Timing]:
    command = [str(python), str(Path(__file__).with_name("openvino_peer.py")), str(gguf), str(clients)]
    output = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Timing(**timing) for timing in json.loads(output.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder; or an archive, whose weights --weights must name")
    parser.add_argument("--weights", nargs="+", default=["int8"], choices=["int8", "int4", "unquantized"])
    parser.add_argument("--runner", help="to force one")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's server")
    parser.add_argument("--gguf", type=Path, nargs="+", required=True, help="named like MODEL-Q8_0.gguf")
    parser.add_argument("--llama-flags", help="in place of those for each workload")
    parser.add_argument("--ik-flags", help="likewise")
    parser.add_argument("--openvino", type=Path, help="a Python with openvino-genai, which gets the first GGUF file")
    parser.add_argument("--workloads", nargs="+", default=STANDARD, choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, nargs="+", default=[3], help="one number, or one for each workload")
    parser.add_argument("--peer-requests", type=int, help="only so many for a peer, whose rate must not depend on it")
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    programs = {
        "llama.cpp": (args.llama_server, args.llama_flags, llama_flags),
        "ik_llama.cpp": (args.ik_server, args.ik_flags, ik_flags),
    }
    results, rates = [], {}
    with tempfile.TemporaryDirectory() as store, contextlib.ExitStack() as stack:
        ours: dict[str, Contestant] = {}
        for weights in args.weights:
            quantization = None if weights == "unquantized" else weights
            if is_archive(args.model):
                archive = Archive(Path(args.model))
            else:
                archive = build(args.model, Path(store), quantization=quantization, runner=args.runner)
            target = stack.enter_context(tsllm_server(f"tsllm {weights}", archive))
            ours[target.name] = partial(run_jobs, target, stream=args.stream)
        for name, count in zip(args.workloads, itertools.cycle(args.rounds)):
            with contextlib.ExitStack() as peers:
                contestants = dict(ours)
                for gguf, (peer, (program, given_flags, best_flags)) in itertools.product(args.gguf, programs.items()):
                    if not program:
                        continue
                    gguf_type = gguf.stem.rpartition("-")[2]
                    label = f"{peer} {gguf_type}"
                    flags = given_flags.split() if given_flags else best_flags(name, gguf_type)
                    server = llama_server(label, program, gguf, ["-t", str(usable_threads()), *flags])
                    contestants[label] = partial(run_jobs, peers.enter_context(server), stream=args.stream)
                if args.openvino:
                    label = f"OpenVINO GenAI {args.gguf[0].stem.rpartition('-')[2]}"
                    contestants[label] = partial(run_openvino, args.openvino, args.gguf[0])
                rounds: dict[str, list[list[Timing]]] = {label: [] for label in contestants}
                for _ in range(count):
                    jobs = WORKLOADS[name].jobs(secrets.randbits(64))
                    # Like weights run back to back, so that the machine's load changes least between them.
                    for label in sorted(contestants, key=lambda label: label.endswith(("unquantized", "F16"))):
                        own = jobs if label in ours else jobs[: args.peer_requests]
                        rounds[label].append(contestants[label](own, WORKLOADS[name].clients))
            for label, timings in rounds.items():
                results.append(report.summarize(label, name, timings))
                rates[name, label] = results[-1][WORKLOADS[name].headline]
                print(name, label, results[-1]["rounds"], file=sys.stderr, flush=True)

    Console(width=120).print(report.table(results))
    print_leads(rates)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if args.chart:
        report.draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
