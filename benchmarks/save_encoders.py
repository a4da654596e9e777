"""Saves one embedder of each native family for embeddings.py, in the files of sentence-transformers.

Three have their published weights. The others have random weights in a published model's shapes, with another model's
vocabulary: the size of the embedding table has no effect on speed.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel, AutoTokenizer

_WORDPIECE, _BPE = "distilbert/distilbert-base-uncased", "answerdotai/ModernBERT-base"
PUBLISHED = {"distilbert": _WORDPIECE, "modernbert": _BPE, "mpnet": "sentence-transformers/all-mpnet-base-v2"}

_GEMMA = {"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 24, "max_position_embeddings": 2048}
_GEMMA |= {"num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 512}
# transformers' defaults are the shapes of nomic-embed-text-v1.5 and gte-multilingual-base.
RANDOM: dict[str, tuple[str, dict[str, Any], str]] = {
    "nomic_bert": ("nomic_bert", {}, _WORDPIECE),
    "gte": ("gte", {"pad_token_id": 0}, _WORDPIECE),
    "embeddinggemma": ("gemma3_text", _GEMMA | {"use_bidirectional_attention": True}, _BPE),
}
# llama.cpp's converter reads these keys, which Nomic's own files have.
_NOMIC: dict[str, Any] = {"n_positions": 8192, "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": 3072}
_NOMIC["rotary_emb_base"] = 1000
_NOMIC |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
_NOMIC |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False)
_NOMIC |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)


def save_random(name: str, folder: Path) -> str:
    model_type, options, source = RANDOM[name]
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **options)
    AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def save(name: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = PUBLISHED.get(name) or save_random(name, Path(scratch))
        parts = [
            modules.Transformer(source, max_seq_length=384),
            modules.Pooling(768, "cls" if name == "gte" else "mean"),
        ]
        if name == "embeddinggemma":
            linear = {"bias": False, "activation_function": torch.nn.Identity()}
            parts += [modules.Dense(768, 3072, **linear), modules.Dense(3072, 768, **linear)]
        SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu").save(
            str(folder), create_model_card=False
        )
    if name == "nomic_bert":
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | _NOMIC, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each model")
    parser.add_argument("--models", nargs="+", choices=[*PUBLISHED, *RANDOM], default=[*PUBLISHED, *RANDOM])
    given = parser.parse_args()
    for name in given.models:
        save(name, given.folder / name)


if __name__ == "__main__":
    main()
