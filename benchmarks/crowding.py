"""One stream's speed beside other busy processes, with pinning and without. The cases take turns."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from tsllm import LLM, SamplingParams
from tsllm.platform.host import usable_cores


@contextlib.contextmanager
def busy_processes(count: int, *, own_sessions: bool) -> Iterator[None]:
    command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=own_sessions)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout
            process.stdout.readline()
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, a folder or an archive")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--busy", nargs="+", type=int, default=[1, 2], help="numbers of busy processes, beside none")
    parser.add_argument("--own-sessions", action="store_true", help="Linux may then schedule each as its own group")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    params, cores = SamplingParams(max_tokens=args.tokens, temperature=0, ignore_eos=True), usable_cores()
    runs: dict[tuple[bool, int], list[tuple[float, float]]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        engines = {}
        for pins in (True, False):
            os.environ["TSLLM_PIN_THREADS"] = str(pins)
            llm = LLM(args.model, quantization=args.quantization, num_threads=cores, speculation="none")
            engines[pins] = stack.enter_context(llm)
        for turn in range(args.rounds):
            for count in (0, *args.busy):
                time.sleep(0 if count else 1.1)  # after which threads that were crowded are pinned again
                with busy_processes(count, own_sessions=args.own_sessions):
                    for pins, llm in list(engines.items())[:: -1 if turn % 2 else 1]:
                        llm.generate("Hello", SamplingParams(max_tokens=24, ignore_eos=True))
                        start, cpu = time.perf_counter(), time.process_time()
                        llm.generate("Hello", params)
                        seconds = time.perf_counter() - start
                        runs[pins, count].append((args.tokens / seconds, (time.process_time() - cpu) / seconds))

    print("pinning  busy  tokens/s  of idle  fair share  cores used")
    for (pins, count), results in sorted(runs.items()):
        speed, used = map(statistics.median, zip(*results, strict=True))
        idle = statistics.median(speed for speed, _ in runs[pins, 0])
        fair = cores / (cores + count)
        print(f"{'on' if pins else 'off':7}  {count:4}  {speed:8.0f}  {speed / idle:7.2f}  {fair:10.2f}  {used:10.2f}")


if __name__ == "__main__":
    main()
