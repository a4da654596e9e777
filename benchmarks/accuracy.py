"""Mean KL divergence from transformers in float32, for each of tsllm's weight formats and any GGUF files."""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from servers import FORMATS, build
from transformers import AutoModelForCausalLM, AutoTokenizer

from tsllm import LLM
from tsllm.quality import PROSE, all_logits, compare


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
    parser.add_argument("--text", type=Path, default=PROSE)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="of a Llama")
    parser.add_argument("--weights", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--kv-cache-dtypes", nargs="+", default=["auto"])
    parser.add_argument("--runners", nargs="+", default=["auto"])
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text())[:1024]
    reference = model(torch.tensor([tokens])).logits[0].numpy()

    def show(name: str, size: int, logits: np.ndarray) -> None:
        loss = compare(reference, logits, tokens)
        figures = f"KL {loss.kl_divergence:.2g}, same best token {loss.agreement:.1%}"
        print(f"{name}: {size / 1e6:.0f} MB, {figures}, perplexity x{loss.perplexity_ratio:.3f}, {loss.tokens} tokens")

    for path in args.gguf:
        load_gguf_weights(model, path)
        show(path.name, path.stat().st_size, model(torch.tensor([tokens])).logits[0].numpy())
    del model  # a large one would not fit beside ours
    for path in args.gguf:
        with LLM(path) as llm:
            show(f"{path.name} in tsllm", llm.model.plan.footprint.weight_bytes, all_logits(llm, tokens))
    for weights in args.weights:
        with tempfile.TemporaryDirectory() as store:
            archive = build(args.model, Path(store), **FORMATS[weights]).path  # only a build calibrates int4
            for runner, cache in itertools.product(args.runners, args.kv_cache_dtypes):
                with LLM(archive, runner=runner, kv_cache_dtype=cache) as llm:
                    name = f"{weights}, {llm.model.runner_name}, KV cache {cache}"
                    show(name, llm.model.plan.footprint.weight_bytes, all_logits(llm, tokens))


if __name__ == "__main__":
    main()
