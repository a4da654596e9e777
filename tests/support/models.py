"""Tiny random models, and the real one."""

import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tsllm.checkpoints.hub.sources import find_checkpoint

ROOT = Path(__file__).resolve().parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No size is a multiple of a tile.
TINY = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "vocab_size": 211,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}


def smol_folder():
    return find_checkpoint(SMOL).folder


def copy_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol_folder() / name, folder / name)


def save_tiny(folder, family="llama", dtype=torch.float32, shard="1GB", tokenizer=False, **options):
    """Returns the float32 model that the files hold exactly."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TINY | ({"vocab_size": 49152} if tokenizer else {}) | options)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # transformers leaves biases at 0 and norms at 1
            parameter.normal_(1 if "norm" in name else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        copy_tokenizer(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_ids(count, seed=0, vocab=TINY["vocab_size"]):
    return torch.randint(3, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def reference_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()
