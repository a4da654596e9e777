"""Kimi's tokenizer, which is published as tiktoken's ranks and a Python class. This reads it without that code.

transformers' own conversion of the ranks would cut a text into words by another model's pattern.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

RANKS_FILE = "tiktoken.model"
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED = 256  # ids after the ranks
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
PATTERN = rf"[\p{{Han}}]+|{_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def is_kimi(folder: Path, config: Mapping[str, Any]) -> bool:
    """`config` is tokenizer_config.json."""
    code = config.get("auto_map")
    classes = code.get("AutoTokenizer") if isinstance(code, dict) else None
    return isinstance(classes, list) and _CLASS in classes and (folder / RANKS_FILE).exists()


def kimi_tokenizer(folder: Path, config: Mapping[str, Any]) -> Any:
    """As one of transformers'. It adds no token around a text."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = (line.split() for line in (folder / RANKS_FILE).read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter: Any = TikTokenConverter(str(folder / RANKS_FILE), PATTERN)
    converter.load_tiktoken_bpe = lambda _: ranks  # tiktoken's reader keeps a copy of a file, by its path
    backend, named = converter.converted(), {int(i): each for i, each in config["added_tokens_decoder"].items()}
    ids = range(len(ranks), max([len(ranks) + _RESERVED - 1, *named]) + 1)
    added = (named.get(i, {"content": f"<|reserved_token_{i}|>"}) for i in ids)
    backend.add_tokens(
        [AddedToken(each["content"], normalized=False, special=each.get("special", True)) for each in added]
    )
    roles = {key: config.get(key) for key in ("bos_token", "eos_token", "unk_token", "pad_token")}
    tokens = {key: token["content"] if isinstance(token, dict) else token for key, token in roles.items() if token}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)
