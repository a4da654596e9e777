"""Kimi's tokenizer against tiktoken, which its own class calls."""

import base64
import json

import pytest
import tiktoken

from tsllm.checkpoints.folder import Checkpoint
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.text.tokenizer.kimi import PATTERN

# Some of these are used, and others not, only if a text is cut by the right pattern.
PIECES = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"t'", b"t's", b"11", b"lC", b"a\xe4"]
ADDED = {len(PIECES): "[BOS]", len(PIECES) + 1: "[EOS]", len(PIECES) + 4: "<|im_user|>", len(PIECES) + 5: "<think>"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {index: {"content": token, "special": token != "<think>"} for index, token in ADDED.items()}
    config = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    config |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "TikTokenTokenizer"}))
    (folder / "config.json").write_text('{"model_type": "kimi_k2"}')
    return load_tokenizer(Checkpoint(folder))


@pytest.mark.parametrize("text", ["it's the camelCase", "a中文b 11111\n\n", "<|im_user|> the<think>é[EOS]"])
def test_it_gives_the_ids_of_tiktoken(text, tokenizer):
    ranks, special = {piece: rank for rank, piece in enumerate(PIECES)}, {token: i for i, token in ADDED.items()}
    original = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ids = tokenizer.backend.encode(text).ids
    assert ids == original.encode(text, allowed_special="all")
    assert tokenizer.backend.decode(ids, skip_special_tokens=False) == text


def test_words_end_at_capitals_and_at_chinese_and_keep_their_endings(tokenizer):
    words = tokenizer.backend.pre_tokenizer.pre_tokenize_str("it's camelCase中")
    assert [span for _, span in words] == [(0, 4), (4, 10), (10, 14), (14, 15)]
    assert tokenizer.backend.decode(list(ADDED)) == "<think>"
