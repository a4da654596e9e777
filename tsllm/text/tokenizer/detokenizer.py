"""Incremental detokenization."""

import codecs
from collections.abc import Iterable

from tsllm.text.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Buffers a character's bytes until it is complete. Invalid bytes become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool = True, kept: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept:
            self._skipped -= set(map(tokenizer.backend.token_to_id, kept))
        self._held = b""
        self._is_first = False

    def start_text(self) -> None:
        """The tokens that follow are a text of their own, such as a chat's reply, and do not continue the prompt."""
        self._is_first = True

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if self._is_first:
            self._is_first, data = False, self._tokenizer.first_token_bytes(token_id)
        else:
            data = self._held + self._tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace")
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
