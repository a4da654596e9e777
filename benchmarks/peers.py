"""tsllm against llama.cpp, ik_llama.cpp and OpenVINO GenAI, taking turns in one run. See docs/performance.md."""

import argparse
import contextlib
import itertools
import json
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Console
from servers import FORMATS, build, llama_server, tsllm_server

from tsllm.bench import report
from tsllm.bench.client import Timing, run_jobs
from tsllm.bench.workloads import STANDARD, WORKLOADS, Job, Workload
from tsllm.errors import TsllmError
from tsllm.platform.host import usable_threads

# The GGUF type that each of our formats is compared with.
_COUNTERPARTS = {"int8": "Q8_0", "int4": "Q4_0", "unquantized": "F16", "bfloat16": "F16", "float32": "F16"}
_ATTEMPTS = 4  # at a round: ik_llama.cpp fails a request whose reply is not UTF-8

Contestant = Callable[[list[Job], int], list[Timing]]
Round = dict[str, list[Timing]]  # by contestant


def llama_flags(workload: Workload, gguf_type: str) -> list[str]:
    """A peer gets the best flags that are known for each workload. tsllm runs the same settings for all."""
    return ["-np", "16", "-c", "6144"] if workload == WORKLOADS["chat"] else _one_slot(workload)


def ik_flags(workload: Workload, gguf_type: str) -> list[str]:
    slots = ["-np", "4", "-c", "2048"] if workload == WORKLOADS["chat"] else _one_slot(workload)
    cache = [] if gguf_type == "F16" else ["-ctk", "q8_0", "-ctv", "q8_0"]
    return ["-fa", "on", "-rtr", "-cram", "0", *slots, *cache]


def _one_slot(workload: Workload) -> list[str]:
    return ["-np", "1", "-c", str(max(4096, workload.prompt_words[1] + 512))]


def run_round(contestants: dict[str, Contestant], workload: Workload, peer_requests: int | None) -> Round:
    attempts = iter(range(1, _ATTEMPTS))
    while True:
        jobs = workload.jobs(secrets.randbits(64))
        try:
            # Like weights run back to back, so that the machine's load changes least between them.
            return {
                label: contestants[label](jobs[: None if _is_ours(label) else peer_requests], workload.clients)
                for label in sorted(contestants, key=_gguf_type)
            }
        except TsllmError as error:
            if not next(attempts, None):
                raise
            print(f"Starting the round again: {error}", file=sys.stderr)


def _is_ours(label: str) -> bool:
    return label.startswith("tsllm ")


def _type_of(gguf: Path) -> str:
    return gguf.stem.rpartition("-")[2]


def _gguf_type(label: str) -> str:
    weights = label.split()[-1]
    return _COUNTERPARTS.get(weights, weights)


def phases(timings: list[Timing]) -> dict[str, float]:
    """The median tokens a second of streamed requests, before the first token and after it."""
    return {
        "reading": statistics.median(t.prompt_tokens / (t.arrivals[0] - t.sent) for t in timings),
        "decoding": statistics.median((t.output_tokens - 1) / (t.finished - t.arrivals[0]) for t in timings),
    }


def print_leads(rates: dict[tuple[str, str], float]) -> None:
    """tsllm over the fastest peer with like weights. `rates` are by workload and contestant."""
    for (workload, label), rate in rates.items():
        if _is_ours(label):
            like = _gguf_type(label)
            others = {peer: each for (name, peer), each in rates.items() if name == workload and not _is_ours(peer)}
            peers = {peer: each for peer, each in others.items() if peer.endswith(like)}
            if peers:
                best = max(peers, key=peers.__getitem__)
                print(f"{workload}: {label} is {rate:.1f} / {peers[best]:.1f} = {rate / peers[best]:.2f} times {best}")


def run_openvino(python: Path, gguf: Path, jobs: list[Job], clients: int) -> list[Timing]:
    command = [str(python), str(Path(__file__).with_name("openvino_peer.py")), str(gguf), str(clients)]
    output = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Timing(**timing) for timing in json.loads(output.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument(
        "--weights",
        nargs="+",
        default=["int8"],
        help=f"{', '.join(_COUNTERPARTS)}, or the type of a --gguf file for tsllm to run; "
        "FORMAT=FOLDER takes weights that are quantized already, such as an archive's model folder",
    )
    parser.add_argument("--runner", help="to force one")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of tsllm's")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's server")
    parser.add_argument("--gguf", type=Path, nargs="+", required=True, help="named like MODEL-Q8_0.gguf")
    parser.add_argument("--llama-flags", help="in place of those for each workload")
    parser.add_argument("--ik-flags", help="likewise")
    parser.add_argument("--openvino", type=Path, help="a Python with openvino-genai, which gets the first GGUF file")
    parser.add_argument("--workloads", nargs="+", default=STANDARD, choices=WORKLOADS)
    parser.add_argument("--long-words", type=int, help="of the long workload's prompt")
    parser.add_argument("--rounds", type=int, nargs="+", default=[3], help="one number, or one for each workload")
    parser.add_argument(
        "--peer-requests",
        type=int,
        nargs="+",
        default=[None],
        help="only so many for a peer, whose rate must not depend on it; one number, or one for each workload",
    )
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
        ours = []
        for weights, _, source in (each.partition("=") for each in args.weights):
            files = {_type_of(gguf): str(gguf) for gguf in args.gguf}
            if weights not in FORMATS | files:
                parser.error(f"--weights has {weights}, which is neither a format nor the type of a --gguf file")
            given = {"speculation": "none"} | dict(assignment.split("=", 1) for assignment in args.set)
            settings = FORMATS.get(weights, {}) | given | {"runner": args.runner}
            archive = build(source or files.get(weights, args.model), Path(store, weights), **settings)
            ours.append(stack.enter_context(tsllm_server(f"tsllm {weights}", archive)))
        for name, count, most in zip(args.workloads, itertools.cycle(args.rounds), itertools.cycle(args.peer_requests)):
            workload, stream = WORKLOADS[name], args.stream or name == "long"
            if name == "long" and args.long_words:
                workload = replace(workload, prompt_words=(args.long_words, args.long_words))
            with contextlib.ExitStack() as peers:
                contestants: dict[str, Contestant] = {
                    each.name: partial(run_jobs, each, stream=stream) for each in ours
                }
                for gguf, (peer, (program, given_flags, best_flags)) in itertools.product(args.gguf, programs.items()):
                    if not program:
                        continue
                    gguf_type = _type_of(gguf)
                    label = f"{peer} {gguf_type}"
                    flags = given_flags.split() if given_flags else best_flags(workload, gguf_type)
                    server = llama_server(label, program, gguf, ["-t", str(usable_threads()), *flags])
                    contestants[label] = partial(run_jobs, peers.enter_context(server), stream=stream)
                if args.openvino:
                    label = f"OpenVINO GenAI {_type_of(args.gguf[0])}"
                    contestants[label] = partial(run_openvino, args.openvino, args.gguf[0])
                rounds = [run_round(contestants, workload, most) for _ in range(count)]
            for label in contestants:
                results.append(report.summarize(label, name, [each[label] for each in rounds]))
                rates[name, label] = results[-1][workload.headline]
                print(name, label, results[-1]["rounds"], file=sys.stderr, flush=True)
                if name == "long":
                    for phase, rate in phases([timing for each in rounds for timing in each[label]]).items():
                        rates[f"long, {phase}", label] = rate
                        print(name, label, phase, round(rate, 1), file=sys.stderr, flush=True)

    Console(width=120).print(report.table(results))
    print_leads(rates)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if args.chart:
        report.draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
