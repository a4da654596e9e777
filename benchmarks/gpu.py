"""The engine on a GPU, with random weights of Llama-3.1-8B's shape. Needs no download and no native library."""

import argparse
import json
import logging
import math
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from random_model import random_checkpoint

from tsllm import LLM, SamplingParams

SHAPE = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}


def read_bandwidth(device: str) -> float:
    data, rates = torch.ones(1 << 29, device=device), []
    for _ in range(9):
        start = time.perf_counter()
        data.sum().item()
        rates.append(data.nbytes / (time.perf_counter() - start))
    return float(statistics.median(rates))


def tokens_per_second(llm: LLM, lengths: list[tuple[int, int]]) -> float:
    prompts = [random.choices(range(llm.model.input_processor.vocab_size), k=prompt) for prompt, _ in lengths]
    start = time.perf_counter()
    outputs = llm.generate(prompts, [SamplingParams(max_tokens=new, ignore_eos=True) for _, new in lengths])
    return sum(len(output.token_ids) for output in outputs) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--shape", type=json.loads, default={}, help="changes to config.json, as JSON")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    random.seed(0)
    ceiling = read_bandwidth(args.device)
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = random_checkpoint(Path(folder), SHAPE | args.shape)
        llm = LLM(checkpoint, device=args.device, runner="packed", max_num_seqs=512, max_model_len=2048)
    read = sum(tensor.nbytes for name, tensor in checkpoint.tensors.items() if "embed" not in name)
    single = statistics.median(tokens_per_second(llm, [(32, 256)]) for _ in range(3))
    print(f"one stream: {single:.0f} tokens/s, {single * read / ceiling:.0%} of {ceiling / 1e9:.0f} GB/s")

    def chat_length() -> int:  # a mean of about 210, with a long tail
        return min(1024, math.ceil(random.lognormvariate(5, 0.9)))

    many = tokens_per_second(llm, [(chat_length(), chat_length()) for _ in range(args.prompts)])
    print(f"{args.prompts} chat-length prompts: {many:.0f} output tokens/s")


if __name__ == "__main__":
    main()
