"""All that one short run on a GPU can tell: each GPU test, each figure, and the costliest kernels.

Everything runs in processes of its own with a deadline, since after a fault on the GPU a process can do nothing more.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PYTEST = ("-m", "pytest", "-p", "no:cacheprovider", "--confcutdir", "tests/gpu", "--tb=short", "--show-capture=log")
_EVERY_FAMILY = ("-m", "")  # also those that are too slow for the interpreter
# A GPU adds nothing to these, and a planted fault could cost it a process.
_WITHOUT_A_GPU = ("tests/gpu/test_compiling.py", "tests/gpu/test_ranks.py", "tests/gpu/test_planted_faults.py")
_RESULT = re.compile(r"^(tests/gpu/\S+?::.*?) (PASSED|FAILED|SKIPPED|ERROR)\b", re.MULTILINE)
# The share of the time by which each part must end. What one leaves, the next may use.
_TESTS_END, _PARTS_END = 0.33, {"throughput": 0.6, "int4": 0.75, "policy": 1.0}


def run(arguments: list[str], deadline: float) -> tuple[int | None, str]:
    """The exit status, or None if time ran out; and all that it printed."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        timeout = max(0.0, deadline - time.monotonic())
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, timeout=timeout, **pipes)  # type: ignore[call-overload]
    except subprocess.TimeoutExpired as error:
        return None, (error.stdout or b"").decode(errors="replace")
    return done.returncode, done.stdout.decode(errors="replace")


def run_tests(tests: list[str], deadline: float) -> dict[str, str]:
    """Each test's outcome. After a failure, the rest get a new process."""
    outcomes: dict[str, str] = {}
    while left := [test for test in tests if test not in outcomes]:
        status, output = run([*_PYTEST, *_EVERY_FAMILY, "-vv", "-x", *left], deadline)
        outcomes |= dict(_RESULT.findall(output))
        if status is None:
            break
        if status:
            failure = output.partition("= FAILURES =")[2] or output
            print(failure[-2500:], flush=True)
        if status not in (0, 1) or not _RESULT.search(output):
            outcomes.setdefault(next((test for test in left if test not in outcomes), left[-1]), "CRASHED")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=460, help="for all of it")
    parser.add_argument("-k", default="", help="only the tests that match, as for pytest")
    given, start = parser.parse_args(), time.monotonic()
    deadline = start + _TESTS_END * given.seconds
    ignored = [f"--ignore={path}" for path in _WITHOUT_A_GPU]
    status, listing = run([*_PYTEST, *_EVERY_FAMILY, "--collect-only", "-k", given.k, *ignored, "tests/gpu"], deadline)
    tests = [line for line in listing.splitlines() if line.startswith("tests/gpu/") and "::" in line]
    if status != 0:
        print(listing)
    workers = min(12, len(os.sched_getaffinity(0)))  # most of the time goes to compiling kernels
    with ThreadPoolExecutor(workers) as pool:
        shares = pool.map(lambda first: run_tests(tests[first::workers], deadline), range(workers))
        outcomes = dict.fromkeys(tests, "NO TIME") | {test: outcome for own in shares for test, outcome in own.items()}
    for test, outcome in outcomes.items():
        print(f"{outcome:8}{test.removeprefix('tests/gpu/')}", flush=True)

    good = sum(outcome in ("PASSED", "SKIPPED") for outcome in outcomes.values())
    summary, has_failed = [f"{good} of {len(tests)} tests passed or were skipped"], status != 0 or good < len(tests)
    for part, end in _PARTS_END.items():
        status, output = run(["benchmarks/gpu.py", part], start + end * given.seconds)
        print(f"\n== {part}\n{output[-6000:]}", flush=True)
        summary += re.findall(r"^FIGURE (.*)", output, re.MULTILINE)
        if status != 0:
            summary.append(f"{part} {'ran out of time' if status is None else 'failed'}")
            has_failed = True
    print(f"\n== After {time.monotonic() - start:.0f} s", *summary, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
