"""What a picture costs its own request, a later turn, and a stream that runs meanwhile; through TorchServe."""

import argparse
import base64
import io
import itertools
import json
import statistics
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from servers import FORMATS, build, tsllm_server

from tsllm.bench.client import Target


def post(target: Target, route: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {target.api_key}"}
    request = urllib.request.Request(
        f"{target.url}/{route}", json.dumps({"model": target.model, **body}).encode(), headers
    )
    return urllib.request.urlopen(request, timeout=600)


def picture(seed: int) -> dict[str, Any]:
    pixels, file = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize((1024, 768)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}],
    }


def first_token_seconds(target: Target, *messages: dict[str, Any]) -> float:
    start = time.perf_counter()
    post(target, "chat/completions", messages=messages, max_tokens=1).read()
    return time.perf_counter() - start


def stream(target: Target, arrivals: list[float], stop: threading.Event) -> None:
    with post(target, "completions", prompt="Once", max_tokens=8000, ignore_eos=True, stream=True) as response:
        for _ in itertools.takewhile(lambda _: not stop.is_set(), filter(bytes.strip, response)):
            arrivals.append(time.perf_counter())


def one_round(target: Target, seed: int) -> dict[str, float]:
    question = picture(2 * seed)
    figures = {"s to the first token, with a new picture": first_token_seconds(target, question)}
    turn = {"role": "assistant", "content": "Colours."}, {"role": "user", "content": "Which?"}
    figures["s in the next turn"] = first_token_seconds(target, question, *turn)
    arrivals: list[float] = []
    reader = threading.Thread(target=stream, args=(target, arrivals, stop := threading.Event()))
    reader.start()
    time.sleep(3)
    before, seconds = len(arrivals), first_token_seconds(target, picture(2 * seed + 1))
    stop.set()
    reader.join()
    figures["tokens/s of a stream alone"] = (before - 1) / (arrivals[before - 1] - arrivals[0])
    figures["tokens/s while a picture is read"] = (len(arrivals) - before) / seconds
    figures["s of its longest pause"] = float(np.diff(arrivals[before - 1 :]).max())
    figures["s to the first token beside that stream"] = seconds
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--format", default="int8", choices=FORMATS)
    parser.add_argument("--processor", type=json.loads, help="mm_processor_kwargs, as JSON")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    settings = FORMATS[given.format] | {"mm_processor_kwargs": given.processor}
    with (
        tempfile.TemporaryDirectory() as store,
        tsllm_server("tsllm", build(given.model, Path(store), **settings)) as target,
    ):
        rounds = [one_round(target, seed) for seed in range(given.rounds)]
    for name in rounds[0]:
        print(f"{statistics.median(each[name] for each in rounds):8.2f} {name}")


if __name__ == "__main__":
    main()
