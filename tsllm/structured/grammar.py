"""Output that follows a JSON schema, a regular expression or a grammar, enforced token by token with llguidance."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import llguidance
import numpy as np

from tsllm.errors import RequestError
from tsllm.structured.masker import GrammarMasker
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.work.clients import current_client
from tsllm.work.lanes import TEXT_LANE

MAX_GRAMMAR_BYTES = 100_000
_MOST_LEXER_STATES = 50_000  # of a kilobyte or two each
_REPEATED_GROUP = re.compile(r"(?<!\\)[)\w]\s*\{(\d*,)?\d\d")  # or a rule, ten times or more
_WALKED_TOKENS = 256
_SECONDS_PER_CHARACTER = 1e-5  # of compiling, roughly

# With free whitespace, a small model can fill max_tokens with blank lines.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Where a special token may be. DeepSeek's DSML is one inside a tag.
_TAGS = re.compile(r"(｜DSML｜|<(?!/?｜DSML)[^<>]*>|\[[A-Z_/]+\])")


class Grammar:
    """One generation's place in a grammar."""

    may_end = True  # wherever the grammar itself lets it

    def __init__(self, matcher: llguidance.LLMatcher, masker: GrammarMasker) -> None:
        self.origin = self._shared = matcher
        self.masker = masker

    def copy(self) -> "Grammar":
        other = Grammar(self.matcher.deep_copy() if "matcher" in vars(self) else self._shared, self.masker)
        other.origin = self.origin
        return other

    @property
    def grammars(self) -> tuple["Grammar"]:
        return (self,)

    @functools.cached_property
    def matcher(self) -> llguidance.LLMatcher:
        """Copied at its first use, since a request may have a thousand sequences waiting."""
        return self._shared.deep_copy()

    @property
    def is_accepting(self) -> bool:
        """Whether the text may end here."""
        return self.matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        """Whether it must."""
        return self.matcher.is_stopped()

    def try_advance(self, token_ids: list[int]) -> bool:
        """Return False, and be of no more use, if the grammar does not allow these tokens."""
        count = (matcher := self.matcher).try_consume_tokens(token_ids)
        if matcher.is_error():
            raise self.failure()
        return count == len(token_ids)

    def advance(self, token_id: int) -> bool:
        if not (matcher := self.matcher).consume_token(token_id):
            raise self.failure()
        return matcher.is_stopped()

    def failure(self) -> RequestError:
        return RequestError(f"The output format cannot be followed: {_problem(self.matcher)}")


class GrammarCompiler:
    """Compiles on the caller's thread, in turns and without the GIL. `param` names the request's field, for errors."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Iterable[int]) -> None:
        """Indexes the vocabulary now, since that one step holds the GIL and would stall running streams."""
        backend = tokenizer.backend
        size, ends = max(vocab_size, backend.get_vocab_size()), sorted(end_ids)
        self._vocabulary: llguidance.LLTokenizer | ValueError
        try:
            self._vocabulary = llguidance.LLTokenizer(backend.to_str(), size, ends or None)
        except ValueError as error:
            self._vocabulary = error
        self.end_ids, self.masker = ends, GrammarMasker(size, ends)
        self._added_ids = tokenizer.added_ids
        self._recent_matcher = functools.lru_cache(8)(self._matcher)
        self.cached = functools.lru_cache(32)(functools.partial(self.lark, param="The model's markup"))

    def json_schema(self, schema: dict[str, Any], param: str, *, strict: bool = False) -> Grammar:
        """A keyword that cannot be enforced, such as uniqueItems, is refused if `strict` and else ignored."""
        source = within_limit(json.dumps(schema), param)
        try:
            source = llguidance.LLMatcher.grammar_from_json_schema(source, _JSON_STYLE, {"lenient": not strict})
        except ValueError as error:
            raise RequestError(f"{param} cannot be enforced: {str(error)[:500]}", param) from None
        return self._compile(source, param)

    def grammar(self, text: str, param: str) -> Grammar:
        """Compile a user's grammar, in Lark's notation or in GBNF."""
        within_limit(text, param)
        try:
            source = llguidance.grammar_from("grammar", text)
        except ValueError as error:
            raise RequestError(f"{param} cannot be enforced: {str(error)[:500]}", param) from None
        return self._compile(source, param)

    def lark(self, source: str, param: str) -> Grammar:
        return self._compile(llguidance.LLMatcher.grammar_from_lark(source), param)

    def split(self, text: str) -> list[str | int]:
        """A model's markup as text and the ids of special tokens, which no text in a grammar matches."""
        pieces: list[str | int] = []
        for piece in filter(None, _TAGS.split(text)):
            token_id = self._added_ids.get(piece)
            if token_id is not None and self._require_vocabulary().is_special_token(token_id):
                pieces.append(token_id)
            elif pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            else:
                pieces.append(piece)
        return pieces

    def literal(self, text: str) -> str:
        """Markup in Lark's notation."""
        pieces = self.split(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else json.dumps(p, ensure_ascii=False) for p in pieces)

    def tokens(self, text: str) -> list[int]:
        """Some tokens that spell this markup."""
        spell = self._require_vocabulary().greedy_tokenize
        return [token for piece in self.split(text) for token in ([piece] if isinstance(piece, int) else spell(piece))]

    def regex(self, pattern: str, param: str) -> Grammar:
        return self._compile(llguidance.LLMatcher.grammar_from_regex(within_limit(pattern, param)), param)

    def choice(self, choices: Sequence[str], param: str) -> Grammar:
        rule = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        return self._compile(within_limit(f"start: CHOICE\nCHOICE: {rule}", param), param)

    def _require_vocabulary(self, param: str | None = None) -> llguidance.LLTokenizer:
        if isinstance(self._vocabulary, ValueError):
            raise RequestError(f"This model's tokenizer does not allow structured output: {self._vocabulary}", param)
        return self._vocabulary

    def _compile(self, source: str, param: str) -> Grammar:
        return Grammar(self._recent_matcher(source, param, current_client()), self.masker)

    def _matcher(self, source: str, param: str, client: str) -> llguidance.LLMatcher:
        """`client` is only part of the cache's key: a fast answer would show that another had sent this grammar."""
        limits = llguidance.LLParserLimits(max_lexer_states=_MOST_LEXER_STATES, verbose_errors=False)
        with TEXT_LANE.turn("grammar", len(source) * _SECONDS_PER_CHARACTER):
            matcher = llguidance.LLMatcher(self._require_vocabulary(param), source, log_level=0, limits=limits)
            if not matcher.is_error():
                matcher.compute_bitmask()  # the first mask is the dear one, and shows a grammar that nothing matches
        failed = _walk(matcher) if _REPEATED_GROUP.search(source) else matcher
        if failed.is_error():
            raise RequestError(f"{param} cannot be enforced: {_problem(failed)}", param)
        return matcher


def _walk(start: llguidance.LLMatcher) -> llguidance.LLMatcher:
    """A copy after some random tokens. A pattern that reads one text in many ways fails only once the text is long."""
    matcher, chance = start.deep_copy(), np.random.default_rng(0)
    for _ in range(_WALKED_TOKENS):
        if matcher.is_stopped():
            break
        with TEXT_LANE.turn("grammar"):
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
            if len(allowed) and not matcher.is_error():
                matcher.consume_token(int(chance.choice(allowed)))
    return matcher


def _problem(matcher: llguidance.LLMatcher) -> str:
    problem = matcher.get_error().removesuffix("<non-verbose/>").strip()[:500]
    if problem.startswith("lexer error: too many"):
        return f"it matches a text in too many ways ({problem}). Put a separator in each repeat: (\\w+ ){{1,200}}."
    return problem


def json_rule(schema: dict[str, Any], *, strict: bool) -> str:
    """A schema as the body of a rule in Lark's notation."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | {"lenient": not strict}})


def within_limit(source: str, param: str) -> str:
    if (size := len(source.encode())) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}.", param)
    return source
