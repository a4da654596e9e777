"""Output that follows a JSON schema or a regular expression, enforced token by token with llguidance."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import llguidance
import numpy as np

from tsllm.errors import RequestError

if TYPE_CHECKING:
    from tsllm.engine.input_processor import InputProcessor

MAX_GRAMMAR_BYTES = 100_000

# With free whitespace, a small model can fill max_tokens with blank lines.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One generation's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def mask(self, logits: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def advance(self, token_id: int) -> bool:
        self._matcher.consume_token(token_id)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The output format cannot be followed: {self._matcher.get_error()[:500]}")


class GrammarCompiler:
    """Compiles on the caller's thread, without the GIL. `param` names the request's field, for errors."""

    def __init__(self, inputs: "InputProcessor") -> None:
        """Indexes the vocabulary now, since that one step holds the GIL and would stall running streams."""
        backend = inputs.require_tokenizer().backend
        size, ends = max(inputs.vocab_size, backend.get_vocab_size()), sorted(inputs.defaults.eos_token_ids)
        self._vocabulary: llguidance.LLTokenizer | ValueError
        try:
            self._vocabulary = llguidance.LLTokenizer(backend.to_str(), size, ends or None)
        except ValueError as error:
            self._vocabulary = error

    def json_schema(self, schema: dict[str, Any], param: str) -> Grammar:
        source = _within_limit(json.dumps(schema), param)
        try:
            return self._compile(llguidance.LLMatcher.grammar_from_json_schema(source, defaults=_JSON_STYLE), param)
        except RequestError:
            raise
        except ValueError as error:
            raise RequestError(f"{param} cannot be enforced: {str(error)[:500]}", param) from None

    def regex(self, pattern: str, param: str) -> Grammar:
        return self._compile(llguidance.LLMatcher.grammar_from_regex(_within_limit(pattern, param)), param)

    def choice(self, choices: Sequence[str], param: str) -> Grammar:
        rule = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        return self._compile(_within_limit(f"start: CHOICE\nCHOICE: {rule}", param), param)

    def _compile(self, source: str, param: str) -> Grammar:
        if isinstance(self._vocabulary, ValueError):
            raise RequestError(f"This model's tokenizer does not allow structured output: {self._vocabulary}", param)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first mask is the dear one, and shows a grammar that nothing matches
        if matcher.is_error():
            raise RequestError(f"{param} cannot be enforced: {matcher.get_error()[:500]}", param)
        return Grammar(matcher)


def _within_limit(source: str, param: str) -> str:
    if (size := len(source.encode())) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}.", param)
    return source
