"""Tiny Qwen3 rerankers as llama.cpp's converter writes them. To record them again, see gguf_samples.py."""

import tempfile
from pathlib import Path

import torch
from transformers import Qwen2Tokenizer

from support.gguf_samples import TEMPLATE, convert, file_name, pack, sample_model

RECORDED = Path(__file__).with_suffix(".tar.xz")
_MODELS = {
    name: {"qwen3": {"tie_word_embeddings": name == "tied", "max_position_embeddings": 512, "vocab_size": 102}}
    for name in ("tied", "untied")
}


def _tokenizer():
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    tokens = [*map(chr, range(0x21, 0x7F)), "Ġ", "Ċ", *map("".join, merges), "<|endoftext|>"]
    tokenizer = Qwen2Tokenizer({token: index for index, token in enumerate(tokens)}, merges, chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    return tokenizer


def gguf_logits(folder, name):
    """A function from a prompt and some tokens to their logits after it, in the model that the file was made of."""
    model, tokenizer = sample_model(folder, "qwen3", _MODELS[name]), _tokenizer()

    @torch.no_grad()
    def logits(prompt, *tokens):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        return model(ids).logits[0, -1, tokenizer.convert_tokens_to_ids(list(tokens))]

    return logits


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in _MODELS.items():
            folder = Path(scratch, f"Qwen3-Reranker-{name}")  # the converter knows a reranker by its name
            sample_model(folder, "qwen3", options).save_pretrained(folder)
            _tokenizer().save_pretrained(folder)
            convert(folder, Path(scratch, file_name(name)))
        pack(RECORDED, [Path(scratch, file_name(name)) for name in _MODELS])
