"""A model's tokenizer, with the bytes that each token stands for."""

import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from tsllm.checkpoints.folder import VOCABULARY_FILES
from tsllm.errors import ModelError, RequestError
from tsllm.text.tokenizer.plain import APART, PLAIN, PlainEncoder, unmarked
from tsllm.utils.files import read_json, read_text
from tsllm.work.lanes import tokenizing

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LEAD = "\U0010fffd"  # takes the space that goes before a text, and merges with nothing after it
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Byte-level BPE shows a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def read_config(folder: Path) -> dict[str, Any]:
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | read_json(folder / "tokenizer_config.json", optional=True)


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text has half of a surrogate pair at character {error.start}.") from None


class Tokenizer:
    """A folder's tokenizer.json as it is, or else what auto_tokenizer.py has made. Safe to share between threads."""

    def __init__(
        self, folder: Path, backend: tokenizers.Tokenizer | None = None, config: dict[str, Any] | None = None
    ) -> None:
        self.config = read_config(folder) if config is None else config
        # Such as bos_token, as chat templates know them.
        self.named_tokens: dict[str, str] = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.config.items()
            if key.endswith("_token") and (isinstance(value, str) or (isinstance(value, dict) and "content" in value))
        }
        self.backend = _read_backend(folder, self.config) if backend is None else backend
        self.backend.no_truncation()
        self.backend.no_padding()
        self._added = self.backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in self._added.items()}
        self.special_ids = frozenset(
            {token_id for token_id, token in self._added.items() if token.special}
            | {self.named_id(name) for name in self.named_tokens}
        )
        decoder = json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else {}
        self._decoders = {part.get("type") for part in decoder.get("decoders", [decoder])}
        self._bytes: dict[int, bytes] = {}

    def named_id(self, name: str) -> int | None:
        token = self.named_tokens.get(name)
        return None if token is None else self.backend.token_to_id(token)

    def special_tokens_in(self, texts: Iterable[str]) -> set[str]:
        joined = "\0".join(texts)
        tokens = self.added_ids.items() if joined else ()
        return {token for token, token_id in tokens if token_id in self.special_ids and token in joined}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A spelling of an added token becomes that token, unless it has one of the marks of plain.py."""
        if PLAIN in text or APART in text:
            check_characters(unmarked(text))
            before, after = self._frame if add_special_tokens else ([], [])
            ids = before + self._plain.encode(text) + after
        else:
            (ids,) = self.encode_all([text], add_special_tokens=add_special_tokens)
        if add_special_tokens and len(ids) > 1 and ids[0] == ids[1] == self._added_bos:
            del ids[0]  # the text brought its own
        return ids

    def encode_all(self, texts: list[str], *, add_special_tokens: bool = False) -> list[list[int]]:
        for text in texts:
            check_characters(text)
        with tokenizing(sum(map(len, texts))):  # the batch form lets go of the GIL
            return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """Like `encode_all`, but the spelling of a special token is ordinary text."""
        return [
            ids if self.special_ids.isdisjoint(ids) else self._plain.encode_unmarked(text, self.special_ids)
            for text, ids in zip(texts, self.encode_all(texts), strict=True)
        ]

    def encode_continuation(self, text: str, hidden_ids: frozenset[int] = frozenset()) -> list[int]:
        """The ids of exactly this text, with no space put before it. The spelling of a hidden token stays text."""
        check_characters(text)
        lead = _LEAD * self.adds_space
        skipped, ids = self.encode_all([lead, lead + text])
        if not hidden_ids.isdisjoint(ids):
            ids = self._plain.encode_unmarked(lead + text, hidden_ids)
        return ids[len(skipped) :]

    def is_found_after_normalizing(self, added_token: str) -> bool:
        """Most added tokens are looked for only in a text as it was given."""
        is_piece = self.backend.model.token_to_id(added_token) is not None
        return is_piece or bool(self._added[self.added_ids[added_token]].normalized)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of a whole sequence, without any space that encoding put in front."""
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that the token adds in the middle of a text. They may be only part of a character."""
        found = self._bytes.get(token_id)
        if found is None:
            found = self._bytes[token_id] = self._spell(token_id)
        return found

    def first_token_bytes(self, token_id: int) -> bytes:
        """What the token gives at the start of a text, where SentencePiece's decoders drop its space."""
        data = self.token_bytes(token_id)
        return self.decode([token_id]).encode() if data[:1] == b" " and "ByteLevel" not in self._decoders else data

    @functools.cached_property
    def longest_token(self) -> int:
        """An upper bound on a token's length, in characters."""
        return max(map(len, self.backend.get_vocab()))

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether encoding puts a space before a text, as SentencePiece does."""
        return b"".join(map(self.token_bytes, self.encode("a", add_special_tokens=False))) == b" a"

    @property
    def leading_ids(self) -> list[int]:
        """The special tokens that are added before a text."""
        return self._frame[0]

    @functools.cached_property
    def _plain(self) -> PlainEncoder:
        unknown = getattr(self.backend.model, "unk_token", None) or self.named_tokens.get("unk_token", "<unk>")
        special_ids = {token_id for token_id in self.special_ids if token_id is not None}
        return PlainEncoder(self.backend, special_ids, self.backend.token_to_id(unknown))

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that are added before and after a text."""
        encoding = self.backend.encode("a")
        own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @functools.cached_property
    def _added_bos(self) -> int | None:
        bos = self.named_id("bos_token")
        return bos if self.backend.encode("").ids[:1] == [bos] else None

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self.backend.id_to_token(token_id)
        if token is None:  # models pad their vocabularies
            return b""
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if "ByteLevel" in self._decoders:
            literal = token_id in self._added or not _BYTE_OF.keys() >= set(token)
            return token.encode() if literal else bytes(_BYTE_OF[character] for character in token)
        # Decoders treat a text's first token apart, so this one goes second.
        text: str = self.backend.decoder.decode(["a", token]) if self.backend.decoder else f"a {token}"
        return text[1:].encode()


def _read_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if not (folder / "tokenizer.json").exists():
        raise ModelError(f"{folder} has no tokenizer. Save one there with the tokenizer's save_pretrained().")
    try:
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        # Some models list tokens in tokenizer_config.json that tokenizer.json lacks.
        for token_id, token in sorted(
            (int(key), value) for key, value in config.get("added_tokens_decoder", {}).items()
        ):
            if backend.id_to_token(token_id) is None:
                options = {key: token[key] for key in _TOKEN_OPTIONS if key in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(f"The tokenizer in {folder} cannot be read: {error}") from None
    return backend
