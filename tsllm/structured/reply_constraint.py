"""Constrains a chat reply in stages: the thinking is unconstrained, and an output format or a tool call follows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tsllm.errors import RequestError
from tsllm.structured.grammar import Grammar, GrammarCompiler
from tsllm.text.parsers.markers import MarkerScanner
from tsllm.text.parsers.prose import Prose
from tsllm.text.parsers.syntax import Thinking
from tsllm.text.tokenizer.detokenizer import Detokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer

_MENTION = r"start: /( [a-z]|[.,`])(?s:.*)/"  # what follows a call's marker in a sentence about it


@dataclass(frozen=True)
class ReplyRules:
    """The constraints on one request's replies. The answer must match `format` or `calls`; with neither, it is free."""

    thinking: Thinking
    is_thinking: bool  # the prompt has opened it
    may_think: bool
    thinking_budget: int | None = None  # tokens, after which the thinking is closed
    format: Grammar | None = None
    calls: Grammar | None = None
    triggers: Sequence[str] = ()  # if set, the answer is free until one of these markers starts a real call

    @property
    def is_free(self) -> bool:
        return bool(self.triggers) or not (self.format or self.calls)


class _Branch(NamedTuple):
    """One way in which the reply may go on."""

    grammar: Grammar
    then: Callable[[], None] | None  # starts the next stage; None if the reply ends with the grammar


class ReplyConstraint:
    """One generation's state in its ReplyRules.

    While it is constrained, it follows every branch that the tokens so far allow. While it is free, it watches the text
    for the markers in `_on_marker`.
    """

    def __init__(self, rules: ReplyRules, compiler: GrammarCompiler, tokenizer: Tokenizer) -> None:
        self._rules = rules
        self._compiler, self.masker = compiler, compiler.masker
        self._text = Detokenizer(tokenizer, skip_special_tokens=False)
        self._branches: list[_Branch] = []
        self._only: Grammar | None = None  # once one branch is left, and the reply ends with it
        self._thought: int | None = None  # tokens so far, while it thinks
        self._prose = Prose()
        self._follows_mention = False  # of a call's outer marker, which its inner one then belongs to
        self._watch({})
        thinking, literal = rules.thinking, compiler.literal
        # Compiled here, since the later stages start on the engine's thread.
        self._open = compiler.cached(f"start: /\\n/? {literal(thinking.open)}")
        self._close = compiler.cached(f"start: {literal(thinking.close)}")
        self._after = compiler.cached("start: " + (literal(thinking.after) or r"/\n\n?/"))
        self._answer = compiler.cached(f"start: {literal(thinking.answer)}") if thinking.answer else None
        self._mention = compiler.cached(_MENTION) if rules.triggers else None
        if rules.is_thinking:
            self._think()
        else:
            self._start_answer(may_think=rules.may_think)

    @property
    def grammars(self) -> list[Grammar]:
        return [self._only] if self._only else [branch.grammar for branch in self._branches]

    @property
    def may_end(self) -> bool:
        if not self._branches:
            return self._rules.is_free
        return any(branch.then is None and branch.grammar.is_accepting for branch in self._branches)

    def advance(self, token_id: int) -> bool:
        if self._only:  # as for nearly every token of a format
            return self._only.advance(token_id)
        if self._branches:
            return self._follow([token_id])
        before, marker, rest = self._scanner.push(self._text.push(token_id))
        if self._rules.triggers and self._thought is None:
            self._prose.add(before)
            self._follows_mention &= not before.strip()
        if marker:
            return self._on_marker[marker](marker, rest)
        if self._thought is not None:
            self._thought += 1
            self._check_budget()
        return False

    def _follow(self, token_ids: list[int]) -> bool:
        followed = [branch for branch in self._branches if branch.grammar.try_advance(token_ids)]
        if not followed:
            raise RequestError("The model's text left the format as its thinking ended.", status=500)
        self._branches = [branch for branch in followed if not branch.grammar.is_complete]
        for branch in followed:
            if branch.then is None and branch.grammar.is_complete and not self._branches:
                return True
            if branch.then and branch.grammar.is_accepting:
                branch.then()
        if len(followed) == 1 and followed[0].then is None:
            self._only = followed[0].grammar
        return False

    def _watch(self, markers: dict[str, Callable[[str, str], bool]]) -> None:
        self._on_marker = markers
        self._scanner = MarkerScanner(markers)

    def _branch(self, grammar: Grammar | None, then: Callable[[], None] | None = None) -> None:
        if grammar:
            self._branches.append(_Branch(grammar.copy(), then))

    def _start_answer(self, *, may_think: bool = False) -> None:
        rules = self._rules
        if rules.is_free:
            opener = {rules.thinking.open: self._on_open} if may_think else {}
            new_part = {rules.thinking.after: self._on_new_part} if rules.thinking.after else {}
            self._watch(opener | new_part | dict.fromkeys(rules.triggers, self._on_trigger))
            return
        self._branch(self._open if may_think else None, self._think)
        self._branch(rules.calls)
        self._branch(rules.format)
        self._branch(rules.format and self._answer, lambda: self._branch(rules.format))

    def _think(self) -> None:
        self._branches, self._thought = [], 0
        self._watch({self._rules.thinking.close: self._on_close})
        self._check_budget()

    def _check_budget(self) -> None:
        budget = self._rules.thinking_budget
        if budget is not None and self._thought is not None and self._thought >= budget:
            self._branch(self._close, self._end_thinking)

    def _end_thinking(self) -> None:
        self._thought = None
        if not self._rules.is_free:
            self._branch(self._after, self._start_answer)
        if self._rules.is_free or not self._rules.thinking.after:
            self._start_answer()

    def _on_open(self, marker: str, rest: str) -> bool:
        self._think()
        return False

    def _on_close(self, marker: str, rest: str) -> bool:
        """`rest` is what the marker's last token has after it."""
        self._end_thinking()
        self._prose.add(rest)
        return bool(self._branches and rest.strip()) and self._follow(self._compiler.tokens(rest.lstrip()))

    def _on_new_part(self, marker: str, rest: str) -> bool:
        self._prose.add(f"\n{rest}")
        return False

    def _on_trigger(self, marker: str, rest: str) -> bool:
        """Start the call grammar at a marker.

        An example, or a call that starts differently from the grammar, stays unconstrained. The parser validates those.
        """
        assert self._rules.calls
        is_quoting = self._follows_mention = self._follows_mention or self._prose.is_quoting
        self._prose.add(marker + rest)
        for text in () if is_quoting else (marker + rest, f" {marker}{rest}"):
            if (grammar := self._rules.calls.copy()).try_advance(self._compiler.tokens(text)):
                self._branches = [_Branch(grammar, None)]
                self._branch(self._mention if marker[-1] in ">]" and not rest else None, self._set_free)
                break
        return False

    def _set_free(self) -> None:
        self._branches = []
