"""Mean KL divergence from transformers in float32, for each of tsllm's weight formats and any GGUF files."""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from servers import FORMATS, build
from transformers import AutoModelForCausalLM, AutoTokenizer

from tsllm import LLM
from tsllm.bench.quality import PROSE, all_logits, compare

_TOKENS = 1024


def load_gguf_weights(model: Any, path: Path) -> None:
    """Run in float32, they leave out llama.cpp's rounding of activations, which is to its advantage."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent pairs, not halves
            weight = weight.view(-1, model.config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2)
        parameter.copy_(weight.reshape(parameter.shape))


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--text", type=Path, nargs="+", default=[PROSE], help="the first 1,024 tokens of each are read")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="of the same model")
    parser.add_argument("--weights", nargs="*", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--kv-cache-dtypes", nargs="+", default=["auto"])
    parser.add_argument("--runners", nargs="+", default=["auto"])
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [tokenizer.encode(path.read_text("utf-8"))[:_TOKENS] for path in args.text]

    def forward(tokens: list[int]) -> np.ndarray:
        return np.asarray(model(torch.tensor([tokens])).logits[0].numpy())

    references = list(map(forward, texts))

    def show(name: str, size: int, logits: Callable[[list[int]], np.ndarray]) -> None:
        print(f"{name}: {size / 1e6:.0f} MB")
        for path, tokens, reference in zip(args.text, texts, references, strict=True):
            loss = compare(reference, logits(tokens), tokens)
            figures = f"KL {loss.kl_divergence:.2g}, same best token {loss.agreement:.1%}"
            print(f"  {path.name}: {figures}, perplexity {loss.perplexity_ratio - 1:+.2%}, {loss.tokens} tokens")

    def show_llm(name: str, llm: LLM) -> None:
        show(name, llm.model.plan.footprint.weight_bytes, functools.partial(all_logits, llm))

    for path in args.gguf if model.config.model_type == "llama" else ():
        load_gguf_weights(model, path)
        show(f"{path.name}, its weights alone", path.stat().st_size, forward)
    model = None  # a large one would not fit beside ours
    for path in args.gguf:
        with LLM(path, max_model_len=_TOKENS) as llm:
            show_llm(f"{path.name} in tsllm", llm)
    for weights in args.weights:
        with tempfile.TemporaryDirectory() as store:
            archive = build(args.model, Path(store), **FORMATS[weights]).path  # only a build calibrates int4
            for runner, cache in itertools.product(args.runners, args.kv_cache_dtypes):
                with LLM(archive, runner=runner, kv_cache_dtype=cache, max_model_len=_TOKENS) as llm:
                    show_llm(f"{weights}, {llm.model.runner_name}, KV cache {cache}", llm)


if __name__ == "__main__":
    main()
