"""Texts a second through HTTP, against llama-server, and sentence-transformers and ONNX Runtime in process."""

import argparse
import base64
import contextlib
import functools
import json
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from servers import FORMATS, build, llama_server, tsllm_server

from tsllm.bench.client import Target
from tsllm.calibration.samples import OWN_TEXT
from tsllm.platform.host import usable_threads

_GGUF_TYPES = {"unquantized": ("F32",), "bfloat16": ("BF16", "F16"), "int8": ("Q8_0",)}
_CLIENTS, _TEXTS_IN_A_REQUEST = 4, 32
_LLAMA_FLAGS = ("-np 1 -c 512 -b 512 -ub 512", "-np 8 -c 4096 -b 512 -ub 512", "-np 4 -c 2048 -b 256 -ub 256 -fa off")
_BATCH_SIZES = (4, 16, 32)

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int, seed: int, reference: SentenceTransformer) -> list[str]:
    """From 5 to 200 tokens, with as many of 5 to 30 as of 30 to 200. The seed moves the words and not the lengths."""
    words, lengths, places = OWN_TEXT.read_text("utf-8").split(), random.Random(0), random.Random(seed)
    texts = []
    for _ in range(count):
        length, start = round(5 * 40 ** lengths.random()), places.randrange(len(words) - 200)
        text = " ".join(words[start : start + length])
        offsets = reference.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets
        texts.append(text[: offsets[:length][-1][1]])
    return texts


def over_http(target: Target, texts: list[str]) -> np.ndarray:
    def post(start: int) -> list[np.ndarray]:
        body = {"model": target.model, "input": texts[start : start + _TEXTS_IN_A_REQUEST], "encoding_format": "base64"}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {target.api_key}"}
        request = urllib.request.Request(f"{target.url}/embeddings", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            found = [item["embedding"] for item in json.load(response)["data"]]
        return [np.frombuffer(base64.b64decode(x), "<f4") if isinstance(x, str) else np.array(x) for x in found]

    with ThreadPoolExecutor(_CLIENTS) as clients:
        return np.stack([x for reply in clients.map(post, range(0, len(texts), _TEXTS_IN_A_REQUEST)) for x in reply])


def in_process(model: str, form: str) -> Iterator[Embed]:
    loaded = SentenceTransformer(model, device="cpu").to(torch.bfloat16 if form == "bfloat16" else torch.float32)
    if form == "int8":
        loaded = torch.ao.quantization.quantize_dynamic(loaded, {torch.nn.Linear})
    return (functools.partial(loaded.encode, batch_size=size) for size in _BATCH_SIZES)


def with_onnx(path: Path, reference: SentenceTransformer) -> Iterator[Embed]:
    import onnxruntime  # not among the development packages: TorchServe's workers import it wherever it is installed

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_threads()
    session = onnxruntime.InferenceSession(path, options)

    def embed(size: int, texts: list[str]) -> np.ndarray:
        order, vectors = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), size):
            batch = reference.tokenizer(
                [texts[i] for i in order[start : start + size]], padding=True, return_tensors="np"
            )
            vectors.append((session.run(None, dict(batch))[0] * batch["attention_mask"][..., None]).sum(1))
        return np.asarray(np.concatenate(vectors)[np.argsort(order)])

    return (functools.partial(embed, size) for size in (1, *_BATCH_SIZES))


def seconds(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # for the last one's threads to stop spinning
    started = time.perf_counter()
    embed(texts)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--formats", nargs="+", default=list(_GGUF_TYPES))
    parser.add_argument("--llama-server", type=Path, nargs="*", default=[], help="llama.cpp's, or a fork's")
    parser.add_argument("--gguf", help="the path of the model's GGUF files, up to -F32.gguf, -Q8_0.gguf and so on")
    parser.add_argument("--onnx", type=Path, help="the model in int8, which is pooled by its mean")
    parser.add_argument("--texts", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    reference = SentenceTransformer(given.model, device="cpu")
    trial = mixed_texts(given.texts // 3, 0, reference)
    expected = reference.encode(trial, normalize_embeddings=True)
    for form in given.formats:
        with tempfile.TemporaryDirectory() as store, contextlib.ExitStack() as servers:
            ours = servers.enter_context(tsllm_server("tsllm", build(given.model, Path(store), **FORMATS[form])))
            ways: dict[str, list[Embed]] = {"tsllm": [functools.partial(over_http, ours)]}
            ways["sentence-transformers"] = list(in_process(given.model, form))
            for program in given.llama_server:
                always = ["--embeddings", "-t", str(usable_threads()), "-cram", "0"]
                files = [Path(f"{given.gguf}-{kind}.gguf") for kind in _GGUF_TYPES[form]]
                started = (
                    llama_server("", program, file, always + flags.split()) for file in files for flags in _LLAMA_FLAGS
                )
                ways[str(program)] = [functools.partial(over_http, servers.enter_context(each)) for each in started]
            if given.onnx and form == "int8":
                ways["ONNX Runtime"] = list(with_onnx(given.onnx, reference))
            best = {
                name: min(own, key=lambda way: min(seconds(way, trial) for _ in range(2))) for name, own in ways.items()
            }
            for _ in range(3):  # the JVM compiles
                best["tsllm"](mixed_texts(given.texts, 0, reference))
            rounds = [mixed_texts(given.texts, seed + 1, reference) for seed in range(given.rounds)]
            times = [{name: seconds(way, texts) for name, way in best.items()} for texts in rounds]
            for name, way in best.items():
                rate = statistics.median(given.texts / each[name] for each in times)
                ratio = statistics.median(each[name] / each["tsllm"] for each in times)
                vectors = way(trial)
                cosines = (vectors * expected).sum(1) / np.linalg.norm(vectors, axis=1)
                accuracy = f"cosine {np.median(cosines):.5f}, at least {cosines.min():.5f}"
                print(f"{form:12} {rate:6.0f} texts/s, tsllm {ratio:.2f}x, {accuracy}  {name}", flush=True)


if __name__ == "__main__":
    main()
