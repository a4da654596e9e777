"""GenerationHandler's throughput over TextHandler's, with 16 clients, on stock TorchServe and behind the gateway."""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import tsllm_serve, tsllm_server

from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench.client import Target
from tsllm.settings import Settings
from tsllm.torchserve.process import OPENER

CLIENTS, REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 48, 32, 64
HANDLER = """
from tsllm import SamplingParams
from tsllm.handlers import GenerationHandler

class Own(GenerationHandler):
    def preprocess(self, data):
        return data[0]["body"]

    def inference(self, body):
        params = SamplingParams(max_tokens=body["max_tokens"], temperature=0, ignore_eos=True)
        if body["stream"]:
            return [({"text": piece} for piece in self.llm.stream(body["prompt"], params))]
        return [{"text": output.text} for output in self.llm.generate(body["prompt"], params)]
"""


def tokens_per_second(url: str, target: Target, *, stream: bool) -> float:
    def ask(_: int) -> None:
        body = {"prompt": random.sample(range(1000, 20000), PROMPT_TOKENS), "max_tokens": OUTPUT_TOKENS}
        body |= {"temperature": 0, "ignore_eos": True, "stream": stream}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {target.api_key}"}
        with OPENER.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            response.read()

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(ask, range(REQUESTS)))
    return REQUESTS * OUTPUT_TOKENS / (time.perf_counter() - started)


def compare(label: str, targets: list[Target], urls: list[str], rounds: int) -> None:
    for stream in (False, True):
        pairs = [
            [tokens_per_second(url, target, stream=stream) for url, target in zip(urls, targets, strict=True)]
            for _ in range(rounds + 1)
        ][1:]
        text, own = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        ratio = statistics.median(second / first for first, second in pairs)
        print(f"{label}, stream={stream}: TextHandler {text:.0f}, GenerationHandler {own:.0f} tokens/s; {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (handler := Path(folder, "own.py")).write_text(HANDLER)
        settings = Settings(quantization="int8")
        recipes = [
            Recipe(arguments.model, name, store=Path(folder), zipped=False, handler=source, settings=settings)
            for name, source in (("text", "text"), ("own", str(handler)))
        ]
        archives = [Archive(Build(recipe).write()) for recipe in recipes]
        with contextlib.ExitStack() as stack:
            targets = [stack.enter_context(tsllm_server(archive.name, archive)) for archive in archives]
            compare("Stock", targets, [target.url.removesuffix("/v1") for target in targets], arguments.rounds)
        with contextlib.ExitStack() as stack:
            targets = [stack.enter_context(tsllm_serve(archive))[0] for archive in archives]
            urls = [f"{target.url.removesuffix('/v1')}/invocations" for target in targets]
            compare("Gateway", targets, urls, arguments.rounds)


if __name__ == "__main__":
    main()
