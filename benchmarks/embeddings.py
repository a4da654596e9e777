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


def fastest(ways: list[Embed], texts: list[str]) -> Embed:
    """The first call of each only warms it up."""
    for way in ways:
        way(texts[:4])
    return min(ways, key=lambda way: seconds(way, texts))


def llama_servers(program: Path, files: list[Path], servers: contextlib.ExitStack) -> list[Embed]:
    """One for each file and set of flags. A fork may lack the model's architecture."""
    always = ["--embeddings", "-t", str(usable_threads()), "-cram", "0"]
    started = (llama_server("", program, file, always + flags.split()) for file in files for flags in _LLAMA_FLAGS)
    try:
        return [functools.partial(over_http, servers.enter_context(each)) for each in started]
    except SystemExit as failure:
        print(failure, flush=True)
        return []


def compare(model: str, form: str, given: argparse.Namespace) -> None:
    reference, name = SentenceTransformer(model, device="cpu"), Path(model).name
    trial = mixed_texts(given.texts // 4, 0, reference)
    expected = reference.encode(trial, normalize_embeddings=True)
    files = [file for kind in _GGUF_TYPES[form] if (file := given.gguf / f"{name}-{kind}.gguf").exists()]
    with tempfile.TemporaryDirectory() as store, contextlib.ExitStack() as servers:
        ours = servers.enter_context(tsllm_server("tsllm", build(model, Path(store), **FORMATS[form])))
        ways: dict[str, list[Embed]] = {"tsllm": [functools.partial(over_http, ours)]}
        ways["sentence-transformers"] = list(in_process(model, form))
        ways |= {str(program): llama_servers(program, files, servers) for program in given.llama_server}
        if given.onnx and form == "int8":
            ways["ONNX Runtime"] = list(with_onnx(given.onnx, reference))
        best = {peer: fastest(own, trial) for peer, own in ways.items() if own}
        for _ in range(3):  # the JVM compiles
            best["tsllm"](mixed_texts(given.texts, 0, reference))
        rounds = [mixed_texts(given.texts, seed + 1, reference) for seed in range(given.rounds)]
        times = [{peer: seconds(way, texts) for peer, way in best.items()} for texts in rounds]
        for peer, way in best.items():
            rate = statistics.median(given.texts / each[peer] for each in times)
            ratio = statistics.median(each[peer] / each["tsllm"] for each in times)
            vectors = way(trial)
            cosines = (vectors * expected).sum(1) / np.linalg.norm(vectors, axis=1)
            accuracy = f"cosine {np.median(cosines):.5f}, at least {cosines.min():.5f}"
            print(f"{name:18} {form:12} {rate:6.1f} texts/s, tsllm {ratio:.2f}x, {accuracy}  {peer}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", nargs="+", default=["sentence-transformers/all-MiniLM-L6-v2"], help="see also save_encoders.py"
    )
    parser.add_argument("--formats", nargs="+", choices=_GGUF_TYPES, default=list(_GGUF_TYPES))
    parser.add_argument("--llama-server", type=Path, nargs="*", default=[], help="llama.cpp's, or a fork's")
    parser.add_argument(
        "--gguf",
        type=Path,
        default=Path(),
        help="a folder that may have NAME-F32.gguf, NAME-Q8_0.gguf and so on",
    )
    parser.add_argument("--onnx", type=Path, help="the one model in int8, which is pooled by its mean")
    parser.add_argument("--texts", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for model in given.model:
        for form in given.formats:
            compare(model, form, given)


if __name__ == "__main__":
    main()
