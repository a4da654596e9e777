"""What a picture costs its own request, a later turn, and a stream that runs meanwhile; through TorchServe.

With --llama-server, the two servers take turns at the same pictures.
"""

import argparse
import base64
import contextlib
import io
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from servers import FORMATS, build, llama_server, tsllm_server

from tsllm.bench.client import Target
from tsllm.platform.host import usable_threads

PEER, NEW_PICTURE = "llama-server", "s to the first token, with a new picture"
_MOST_TOKENS_APART = 0.03  # the text between tiles may differ a little


def post(target: Target, route: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {target.api_key}"}
    request = urllib.request.Request(
        f"{target.url}/{route}", json.dumps({"model": target.model, **body}).encode(), headers
    )
    return urllib.request.urlopen(request, timeout=600)


def picture(seed: int, size: tuple[int, int]) -> dict[str, Any]:
    pixels, file = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize(size).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}],
    }


def first_token(target: Target, *messages: dict[str, Any]) -> tuple[float, int]:
    """The seconds until it, and the prompt's tokens."""
    start = time.perf_counter()
    reply = json.load(post(target, "chat/completions", messages=messages, max_tokens=1))
    return time.perf_counter() - start, reply["usage"]["prompt_tokens"]


def stream(target: Target, arrivals: list[float], stop: threading.Event) -> None:
    with post(target, "completions", prompt="Once", max_tokens=8000, ignore_eos=True, stream=True) as response:
        for _ in itertools.takewhile(lambda _: not stop.is_set(), filter(bytes.strip, response)):
            arrivals.append(time.perf_counter())


def picture_alone(target: Target, question: dict[str, Any]) -> dict[str, float]:
    seconds, tokens = first_token(target, question)
    turn = {"role": "assistant", "content": "Colours."}, {"role": "user", "content": "Which?"}
    next_turn, _ = first_token(target, question, *turn)
    return {"tokens in the prompt": tokens, NEW_PICTURE: seconds, "s in the next turn": next_turn}


def picture_beside_stream(target: Target, question: dict[str, Any]) -> dict[str, float]:
    figures = {}
    arrivals: list[float] = []
    reader = threading.Thread(target=stream, args=(target, arrivals, stop := threading.Event()))
    reader.start()
    time.sleep(3)
    before, seconds = len(arrivals), first_token(target, question)[0]
    stop.set()
    reader.join()
    figures["tokens/s of a stream alone"] = (before - 1) / (arrivals[before - 1] - arrivals[0])
    figures["tokens/s while a picture is read"] = (len(arrivals) - before) / seconds
    figures["s of its longest pause"] = float(np.diff(arrivals[before - 1 :]).max())
    figures["s to the first token beside that stream"] = seconds
    return figures


def fastest_peer(given: argparse.Namespace, seeds: Iterator[int]) -> list[str]:
    """llama-server's flags. One picture decides among the projector's files, with flash attention and without."""
    threads = str(usable_threads())
    shared = ["-t", threads, "-tb", threads, "-np", "2", "-c", "16384", "-cram", "0"]
    variants = [given.llama_flags.split()] if given.llama_flags else [["-fa", "on"], ["-fa", "off"]]
    candidates = [[*shared, "--mmproj", str(file.resolve()), *flags] for file in given.mmproj for flags in variants]

    def seconds(flags: list[str]) -> float:
        with llama_server(PEER, given.llama_server, given.gguf, flags) as target:
            taken, _ = first_token(target, picture(next(seeds), given.size))
        print(f"{taken:8.2f} s with {' '.join(flags)}", file=sys.stderr, flush=True)
        return taken

    return min(candidates, key=seconds) if len(candidates) > 1 else candidates[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--format", default="int8", choices=FORMATS)
    parser.add_argument("--processor", type=json.loads, help="mm_processor_kwargs, as JSON")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of tsllm's")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-stream", action="store_true", help="leave out the picture beside a stream")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, to race")
    parser.add_argument("--gguf", type=Path, help="its model")
    parser.add_argument("--mmproj", type=Path, nargs="+", help="its tower; of several, the fastest is raced")
    parser.add_argument("--llama-flags", help="in place of trying flash attention on and off")
    given, seeds = parser.parse_args(), itertools.count()
    if len({bool(given.llama_server), bool(given.gguf), bool(given.mmproj)}) > 1:
        parser.error("--llama-server, --gguf and --mmproj go together")
    settings = FORMATS[given.format] | {"mm_processor_kwargs": given.processor}
    settings |= dict(each.split("=", 1) for each in given.set)
    with tempfile.TemporaryDirectory() as store, contextlib.ExitStack() as servers:
        targets = [servers.enter_context(tsllm_server("tsllm", build(given.model, Path(store), **settings)))]
        if given.llama_server:
            flags = fastest_peer(given, seeds)
            print(PEER, *flags)
            targets.append(servers.enter_context(llama_server(PEER, given.llama_server, given.gguf, flags)))
        warm_up = picture(next(seeds), given.size)
        counts = [first_token(target, warm_up)[1] for target in targets]
        if max(counts) > (1 + _MOST_TOKENS_APART) * min(counts):
            raise SystemExit(
                f"The prompts have {counts} tokens, so the servers do not cut the picture into the same tiles."
            )
        rounds: dict[str, list[dict[str, float]]] = {target.name: [] for target in targets}
        for number in range(given.rounds):
            alone, beside = (picture(next(seeds), given.size) for _ in range(2))
            for target in targets[:: -1 if number % 2 else 1]:
                figures = picture_alone(target, alone)
                rounds[target.name].append(figures | ({} if given.no_stream else picture_beside_stream(target, beside)))
                print(target.name, rounds[target.name][-1], file=sys.stderr, flush=True)
    print(*(f"{name:>12}" for name in rounds))
    medians = {
        key: [statistics.median(each[key] for each in own) for own in rounds.values()] for key in rounds["tsllm"][0]
    }
    for key, values in medians.items():
        print(*(f"{value:12.2f}" for value in values), key)
    if given.llama_server:
        print(f"tsllm reads a new picture {medians[NEW_PICTURE][1] / medians[NEW_PICTURE][0]:.2f} times as fast.")


if __name__ == "__main__":
    main()
