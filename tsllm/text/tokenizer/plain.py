"""Tokenizes the spelling of a special token as ordinary text, wherever the guard (templates/guard.py) has marked it.

A mark applies to the character before it. Marks are lone surrogates, which no valid text contains.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Container, Iterable, Iterator
from typing import NamedTuple

import tokenizers

from tsllm.work.lanes import tokenizing

PLAIN = "\uda00"  # the character must not become part of an added token
APART = "\uda01"  # it must be a token by itself, which is how a marker made of ordinary text is broken up

_MARKED = re.compile(f"(?s).[{PLAIN}{APART}]+")
_MASK = "\u2603"  # is in no added token, and no normalizer drops it
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def unmarked(text: str) -> str:
    return text.replace(PLAIN, "").replace(APART, "")


def places_of(mark: str, text: str) -> list[int]:
    """Where the characters that have this mark are in the unmarked text, in order."""
    pieces = text.replace(APART if mark == PLAIN else PLAIN, "").split(mark)
    return [end - 1 for end in itertools.accumulate(map(len, pieces[:-1]))]


class Found(NamedTuple):
    token: tokenizers.AddedToken
    start: int
    end: int  # the span includes the blank space that the token strips


class TokenFinder:
    """Finds added tokens by the rules of the tokenizers library, without tokenizing what lies between them."""

    def __init__(
        self, tokens: Iterable[tokenizers.AddedToken], normalizer: tokenizers.normalizers.Normalizer | None
    ) -> None:
        self._backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({_MASK: 0}, unk_token=_MASK))
        self._backend.normalizer = normalizer
        listed = list(tokens)
        self._backend.add_tokens(listed)
        self._by_id = {self._backend.token_to_id(token.content): token for token in listed}

    def find(self, text: str) -> list[Found]:
        with tokenizing(len(text)):
            (encoding,) = self._backend.encode_batch([text])
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [Found(self._by_id[number], *span) for number, span in spans if number in self._by_id]


class PlainEncoder:
    """Encodes as `backend` would if the marked spellings were not added tokens. It shares `backend`'s vocabulary."""

    def __init__(self, backend: tokenizers.Tokenizer, special_ids: Collection[int], unknown_id: int | None) -> None:
        added = backend.get_added_tokens_decoder()
        self._ids = {token.content: token_id for token_id, token in added.items()}
        self._reserved = {*added, *special_ids}
        self._unknown_id = unknown_id
        self._finder = TokenFinder(added.values(), backend.normalizer)
        self._bare = tokenizers.Tokenizer(backend.model)
        self._bare.normalizer, self._bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        # SentencePiece's first space depends on what comes before a text, so a token of the same kind is put there.
        self._stand_ins = {normalized: f"<{secrets.token_hex(16)}>" for normalized in (False, True)}
        self._bare.add_tokens([tokenizers.AddedToken(text, normalized=kind) for kind, text in self._stand_ins.items()])

    def encode(self, marked: str) -> list[int]:
        found = self._finder.find(_MARKED.sub(_MASK, marked.lstrip(PLAIN + APART)))
        return self._encode(unmarked(marked), found, set(places_of(PLAIN, marked)), set(places_of(APART, marked)))

    def encode_unmarked(self, text: str, hidden_ids: Container[int | None]) -> list[int]:
        """As if every one of these added tokens in it had a mark."""
        found = [each for each in self._finder.find(text) if self._ids[each.token.content] not in hidden_ids]
        return self._encode(text, found, range(len(text)), set())

    def _encode(self, text: str, found: list[Found], plain: Container[int], apart: set[int]) -> list[int]:
        """`found` are the added tokens that count. `plain` and `apart` are the places that have those marks."""
        leads = ["", *(self._stand_ins[each.token.normalized] for each in found)]
        starts, ends = [0, *(each.end for each in found)], [*(each.start for each in found), len(text)]
        pieces = [lead + text[start:end] for lead, start, end in zip(leads, starts, ends, strict=True)]
        with tokenizing(len(text)):
            encodings = self._bare.encode_batch(pieces)

        ids: list[int] = []
        for index, encoding in enumerate(encodings):
            own, shift = encoding.ids, starts[index] - len(leads[index])
            if index:
                ids.append(self._ids[found[index - 1].token.content])
            if not apart and self._reserved.isdisjoint(own[bool(index) :]):
                ids += own[bool(index) :]
                continue
            for token_id, (start, end) in itertools.islice(zip(own, encoding.offsets, strict=True), bool(index), None):
                span = range(start + shift, end + shift)
                # A vocabulary may have a special token as an ordinary piece too, as Unigram's do.
                if not apart.isdisjoint(span) or (token_id in self._reserved and any(at in plain for at in span)):
                    ids += self._by_character(token_id, text[span.start : span.stop])
                else:
                    ids.append(token_id)
        return ids

    def _by_character(self, token_id: int, source: str) -> Iterator[int]:
        token = str(self._bare.id_to_token(token_id))
        if _BYTE_TOKEN.fullmatch(token) or (token_id == self._unknown_id and token not in source):
            yield token_id
        else:
            yield from (piece.id for character in token for piece in self._bare.model.tokenize(character))
