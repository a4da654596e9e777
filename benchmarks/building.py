"""`tsllm build` against torch-model-archiver, on a model that is downloaded already."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tsllm.checkpoints.hub.sources import find_checkpoint

BIN = Path(sys.executable).parent


def run(*command: object) -> tuple[float, int]:
    """Seconds, and peak bytes of memory."""
    os.sync()  # so that no command waits for another's writes
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    model = parser.parse_args().model
    checkpoint = find_checkpoint(model)
    files = [*checkpoint.small_files(), *(checkpoint.folder / name for name in checkpoint.shard_names())]
    runs: dict[str, list[tuple[float, int]]] = {}
    for name in [*["tsllm build", "zip-store", "tsllm --help"] * 9, "default"]:
        with tempfile.TemporaryDirectory() as store:
            stock = [
                BIN / "torch-model-archiver",
                "--model-name",
                "tsllm-benchmark",
                "-v",
                "1.0",
                "--export-path",
                store,
            ]
            stock += [
                "--handler",
                Path(__file__).with_name("transformers_handler.py"),
                "--extra-files",
                ",".join(map(str, files)),
            ]
            ours = {"tsllm build": ["build", model, "--store", store], "tsllm --help": ["--help"]}
            command = [BIN / "tsllm", *ours[name]] if name in ours else [*stock, "--archive-format", name]
            runs.setdefault(name, []).append(run(*command))
    for name, results in runs.items():
        seconds, peaks = zip(*results, strict=True)
        print(f"{name}: {statistics.median(seconds):.2f} s, {max(peaks) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
