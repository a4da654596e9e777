"""Saves a published model's shape with random weights, as a folder that tsllm and llama.cpp's converter both read."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import SHAPES
from tokenizers import Tokenizer

from tsllm.checkpoints.parameters import Parameter
from tsllm.models.description import Description
from tsllm.models.registry import describe

_SPREAD = 0.02
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def random_tensor(parameter: Parameter, model: Description, tokenizer: Tokenizer) -> torch.Tensor:
    if len(parameter.shape) == 1 and "bias" not in parameter.name:
        return torch.ones(parameter.shape, dtype=torch.bfloat16)
    # Where layers outweigh the embedding, all tokens come to choose the same experts.
    spread = 1.0 if parameter == model.embedding.weight and not model.tied else _SPREAD
    tensor = torch.empty(parameter.shape, dtype=torch.bfloat16).normal_(0, spread)
    if model.head and parameter == model.head.weight:  # ik_llama.cpp fails a request whose reply is not UTF-8
        texts = tokenizer.decode_batch([[token] for token in range(model.vocab)])
        tensor[[token for token, text in enumerate(texts) if not (text and text.isascii())]] = 0
    return tensor


def as_published(name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Experts come one at a time."""
    module, _, own = name.rpartition(".")
    if not module.endswith(".experts"):
        return {name: tensor}
    parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
    return {
        f"{module}.{number}.{part}.weight": rows
        for number, expert in enumerate(tensor)
        for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a model's folder; it also sets the vocabulary")
    parser.add_argument("--layers", type=int, help="only the first so many")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="a key of config.json")
    args = parser.parse_args()

    tokenizer, config = Tokenizer.from_file(str(args.tokenizer / "tokenizer.json")), dict(SHAPES[args.shape])
    config |= {
        "vocab_size": tokenizer.get_vocab_size(),
        "num_hidden_layers": args.layers or config["num_hidden_layers"],
    }
    config |= {"layer_types": config["layer_types"][: args.layers]} if "layer_types" in config else {}
    config |= {key: json.loads(value) for key, value in (each.split("=", 1) for each in args.set)}
    model = describe(config)
    args.folder.mkdir(parents=True)
    (args.folder / "config.json").write_text(json.dumps(config | {"architectures": [model.name]}, indent=2))
    for name in _TOKENIZER_FILES:
        shutil.copy(args.tokenizer / name, args.folder)
    torch.manual_seed(0)
    files: dict[str, str] = {}
    for number, (parameter, *_) in enumerate(model.ties()):
        tensors, file = (
            as_published(parameter.name, random_tensor(parameter, model, tokenizer)),
            f"model-{number}.safetensors",
        )
        save_file(tensors, args.folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (args.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


if __name__ == "__main__":
    main()
