"""Adds the special tokens that go around a text or a pair, such as [CLS] and [SEP], after truncating the texts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from tsllm.text.tokenizer.tokenizer import Tokenizer

Text = TypeVar("Text", str, list[int])

CHARACTERS_AT_ONCE = 1 << 16


class Framed(NamedTuple):
    """A model's input."""

    ids: list[int]
    prompt_end: int = 0  # where the text starts
    second_text: int = 0  # where a pair's tokens of type 1 start, or 0 if the tokenizer has only one type


class Cuts(NamedTuple):
    """How a query and a document are truncated or chunked."""

    limit: int = 0  # of a pair's tokens; with 0 nothing is cut
    document_tokens: int | None = None  # the most tokens of the document that are read
    chunks: int = 1  # the most chunks that the document may be split into


def shortened(text: Text, length: int, tokenizer: Tokenizer) -> Text:
    return text[max(0, len(text) - length) :] if tokenizer.config.get("truncation_side") == "left" else text[:length]


def chunks_of(query: int, document: int, room: int, most: int) -> tuple[int, list[slice]]:
    """For texts of these lengths: how much of the query is kept, and the document's chunks.

    As at Cohere, a long query leaves the document half of the room.
    """
    kept = min(query, max(room // 2, room - document))
    size = max(1, room - kept)
    return kept, [slice(start, min(start + size, document)) for start in range(0, max(1, document), size)[:most]]


class SpecialTokenFrame:
    """The special tokens around one text (`count` is 1) or a pair (2), found by encoding a probe.

    The spelling of a special token in a text becomes that token, as in sentence-transformers. But an input that
    contains the token `avoided` is tokenized entirely as ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, count: int, avoided: int | None = None) -> None:
        self._tokenizer, self._avoided = tokenizer, avoided
        probe = tokenizer.backend.encode("a", "a" if count == 2 else None)
        self._gaps: list[list[int]] = [[] for _ in range(count + 1)]  # before each text, and after the last
        gap = 0
        for token, text in zip(probe.ids, probe.sequence_ids, strict=True):
            if text is None:
                self._gaps[gap].append(token)
            else:
                gap = text + 1
        self.size = sum(map(len, self._gaps))
        has_types = 1 in probe.type_ids and "token_type_ids" in tokenizer.config.get(
            "model_input_names", ["token_type_ids"]
        )
        self._second_from_end = probe.type_ids.count(1) - probe.sequence_ids.count(1) if has_types else None

    def texts(self, texts: Sequence[str], prompt: str, input_type: str | None, limit: int) -> Iterator[Framed]:
        """With a `limit`, each is cut to that."""
        prompt_end = self._prompt_end(prompt) if prompt else 0
        for text, ids in self._tokenized([prompt + text for text in texts]):
            tokens = self._tokenizer.encode_plain([text]) if self._is_avoided(ids) else [ids]
            yield Framed(self._around(self._cut(tokens, limit) if limit else tokens), prompt_end)

    def pairs(self, query: str, documents: Sequence[str], prompt: str, cuts: Cuts) -> Iterator[list[Framed]]:
        """The chunks of each document."""
        tokenized = self._tokenized([prompt + query, *documents])
        query, query_ids = next(tokenized)
        (plain_query,) = self._tokenizer.encode_plain([query]) if self._avoided is not None else [query_ids]
        for document, ids in tokenized:
            first, second = query_ids, ids
            if self._is_avoided(first) or self._is_avoided(second):
                first, second = plain_query, self._tokenizer.encode_plain([document])[0]
            second = shortened(second, cuts.document_tokens or len(second), self._tokenizer)
            if cuts.chunks > 1:
                kept, chunks = chunks_of(len(first), len(second), cuts.limit - self.size, cuts.chunks)
                pairs = [[first[:kept], second[chunk]] for chunk in chunks]
            else:
                pairs = [self._cut([first, second], cuts.limit) if cuts.limit else [first, second]]
            yield [Framed(self._around(pair), 0, self._second_segment(pair)) for pair in pairs]

    def _is_avoided(self, ids: list[int]) -> bool:
        return self._avoided is not None and self._avoided in ids

    def _tokenized(self, texts: list[str]) -> Iterator[tuple[str, list[int]]]:
        """Tokenize in batches, so that a request can be refused at its first overlong text."""
        start = 0
        while start < len(texts):
            end, size = start, 0
            while end < len(texts) and size < CHARACTERS_AT_ONCE:
                size, end = size + len(texts[end]), end + 1
            yield from zip(texts[start:end], self._tokenizer.encode_all(texts[start:end]), strict=True)
            start = end

    def _prompt_end(self, prompt: str) -> int:
        """As sentence-transformers counts: the prompt as an input of its own, less a last token that is special.

        There, the special ones are those that tokenizer_config.json names or lists.
        """
        tokenizer, ids = self._tokenizer, self._around(self._tokenizer.encode_all([prompt]))
        listed = tokenizer.config.get("extra_special_tokens") or tokenizer.config.get("additional_special_tokens") or ()
        special = [*tokenizer.named_tokens.values(), *(listed.values() if isinstance(listed, dict) else listed)]
        return len(ids) - (bool(ids) and tokenizer.backend.id_to_token(ids[-1]) in special)

    def _around(self, texts: Sequence[list[int]]) -> list[int]:
        tokens = list(self._gaps[0])
        for text, gap in zip(texts, self._gaps[1:], strict=True):
            tokens += text + gap
        return tokens

    def _second_segment(self, texts: Sequence[list[int]]) -> int:
        return 0 if self._second_from_end is None else self.size + len(texts[0]) - self._second_from_end

    def _cut(self, texts: Sequence[list[int]], limit: int) -> list[list[int]]:
        """The texts, cut to at most `limit` tokens with their frame. As in transformers, the longer loses first."""
        room, lengths = max(0, limit - self.size), [len(text) for text in texts]
        if len(texts) == 2 and sum(lengths) > room:
            shorter = min(*lengths, room // 2)
            lengths = [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
        return [shortened(text, min(size, room), self._tokenizer) for text, size in zip(texts, lengths, strict=True)]
