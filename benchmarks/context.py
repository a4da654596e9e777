"""The memory that one long request takes on a model with sliding windows. The weights are random."""

import argparse
import random
import tempfile
from pathlib import Path

import psutil
from random_model import random_checkpoint

from tsllm import LLM, SamplingParams
from tsllm.utils.sizes import format_size

# Five sliding layers to each full one.
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 18, "sliding_window": 512, "vocab_size": 32768}
GEMMA |= {"hidden_size": 640, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(
            random_checkpoint(Path(folder), GEMMA), quantization="int8", speculation="none", enable_prefix_caching=False
        )
    size, process = llm.model.plan.footprint, psutil.Process()
    before = process.memory_info().rss
    llm.generate(random.choices(range(32768), k=args.tokens - 1), SamplingParams(max_tokens=1))
    blocks = -(-args.tokens // size.block_size)
    figures = {
        "The full layers' cache": blocks * size.block_bytes,
        "The whole cache, as planned": size.cache_bytes(args.tokens),
        "Growth of the process, with working memory": process.memory_info().rss - before,
        "The cache if every layer kept every position": blocks * sum(spec.block_bytes for spec in size.groups),
    }
    for name, value in figures.items():
        print(f"{name}: {format_size(value)}")


if __name__ == "__main__":
    main()
