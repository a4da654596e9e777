"""BERT's vocabulary in a GGUF file, as a Hugging Face tokenizer."""

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tsllm.checkpoints.formats.gguf.keys import MetadataKeys

# For each special token, the keys that may have its id, and its id in BERT's own vocabulary.
_SPECIAL = {
    "cls_token": (("cls", "bos"), 101),
    "sep_token": (("seperator", "eos"), 102),
    "unk_token": (("unknown",), 100),
    "pad_token": (("padding",), 0),
    "mask_token": (("mask",), 103),
}


def read_wordpiece(keys: MetadataKeys) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by their keys in tokenizer_config.json."""
    types = keys.get("token_type") or [TokenType.NORMAL] * len(keys["tokens"])
    tokens = [_spelling(token, kind) for token, kind in zip(keys["tokens"], types, strict=True)]
    ids, named = {token: index for index, token in reversed([*enumerate(tokens)])}, {}
    for name, (sources, usual) in _SPECIAL.items():
        stated = [keys.get(f"{source}_token_id", -1) for source in sources]
        named[name] = tokens[next((index for index in stated if 0 <= index < len(tokens)), usual)]
    for key in ("add_bos_token", "add_eos_token"):  # llama.cpp puts both around a text, whatever these say
        keys.get(key)

    tokenizer, lowers = (
        Tokenizer(models.WordPiece(ids, unk_token=named["unk_token"])),
        keys.get("normalizer.lowercase", True),
    )
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowers, strip_accents=keys.get("normalizer.strip_accents", lowers)
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    special = [
        *named.values(),
        *(token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.CONTROL),
    ]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=True) for token in dict.fromkeys(special)])
    last, first = ((named[name], ids[named[name]]) for name in ("sep_token", "cls_token"))
    tokenizer.post_processor = processors.BertProcessing(last, first)
    return tokenizer, named


def _spelling(token: str, kind: int) -> str:
    """GGUF marks the pieces that begin a word, and BERT those that go on with one. Old files leave [CLS] unmarked."""
    if kind == TokenType.CONTROL or (token.startswith("[") and token.endswith("]")):
        return token
    return token[1:] if token.startswith("▁") and len(token) > 1 else f"##{token}"
