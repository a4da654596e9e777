"""Finds a model's markers: the strings that give its prompts their structure, whether or not each is one token."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tsllm.text.parsers.detection import Dialect
from tsllm.text.parsers.dialects import CALLS
from tsllm.text.parsers.syntax import markup_of
from tsllm.text.templates.capabilities import PROBE_ARGUMENTS, PROBE_NAME, Prober, after_sentinels, probe_call
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.templates.normalization import normalize_messages
from tsllm.text.tokenizer.tokenizer import Tokenizer

_TAG = re.compile(r"<</?\w+>>|<[^\s<>=]+(?:>|(?: \w+)?=)|\[/?[A-Z_]{2,}\]|\[\|\w+\|\]")
_BARRED = re.compile(r"<[|｜].*[|｜]>")  # no ordinary token looks like this
_THINKING_OR_CALLS = re.compile(r"(?i)[<\[].*(think|tool_?call|tool_response).*")
_LETTER = re.compile(r"[^\W\d_]")


@dataclass(frozen=True)
class Markers:
    tokens: frozenset[str]  # each is an added token
    # Markers that are ordinary text, each with a pattern for where it counts as one.
    texts: Mapping[str, re.Pattern[str]] = field(default_factory=dict)
    within_turn: frozenset[str] = frozenset()  # those of thinking and calls, which cannot open a turn

    def with_more(self, more: Iterable[str], tokenizer: Tokenizer) -> "Markers":
        new = set(more)
        tokens = new & tokenizer.added_ids.keys()
        texts = {text: re.compile(re.escape(text)) for text in new - tokens}
        return replace(self, tokens=self.tokens | tokens, texts={**self.texts, **texts})


def find_markers(template: ChatTemplate, prober: Prober, dialect: Dialect, tokenizer: Tokenizer) -> Markers:
    syntax, thinking = dialect.calls or CALLS["hermes"], dialect.thinking

    def render(*roles: str) -> str:
        messages = [prober.turn(role) for role in roles]
        if "tool" in roles:
            call = probe_call(PROBE_ARGUMENTS, "object")
            messages[1]["tool_calls"], messages[2]["tool_call_id"] = [call], call["id"]
        return prober.render(normalize_messages(messages, [], prober.capabilities, syntax)[0])

    turns = render("system", "user", "assistant", "user") or render("user")
    shown = turns + render("user", "assistant", "tool", "assistant", "user")
    thought = "\n".join((thinking.open, thinking.close, thinking.answer, *thinking.frame_markers)) * dialect.thinks
    calls = "\n".join(
        (syntax.write([(PROBE_NAME, PROBE_ARGUMENTS)]), *syntax.heads, *syntax.markers, *syntax.other_tags)
    )
    shipped = dialect.shipped.markup if dialect.shipped else ""

    tokens = control_tokens(
        tokenizer, "\n".join((shown, thought, calls, shipped, markup_of(syntax), *template.sources))
    )

    def markers_in(text: str) -> set[str]:
        return {*_TAG.findall(text), *(token for token in tokens if token in text)}

    untagged = {marker for marker in syntax.markers if not markers_in(marker)}
    markers = Markers(tokens, dict(_labels(turns, tokens)))
    markers = markers.with_more({*_TAG.findall(f"{shown}\n{thought}\n{calls}"), *untagged}, tokenizer)
    named = filter(_THINKING_OR_CALLS.fullmatch, (*markers.tokens, *markers.texts))
    of_calls = (markers_in(calls) | untagged | {token for token in tokens if token in shipped}) - markers_in(turns)
    return replace(
        markers, within_turn=frozenset({*named, *markers_in(thought), *of_calls} - markers_in(thinking.after))
    )


def control_tokens(tokenizer: Tokenizer, written: str) -> frozenset[str]:
    """The added tokens that are special or markers. `written` has all that the template and the model write.

    The others, such as runs of spaces and Gemma's <table>, are words of the vocabulary.
    """
    return frozenset(
        token
        for token, token_id in tokenizer.added_ids.items()
        if token.strip() and (token_id in tokenizer.special_ids or _is_marker(token, written))
    )


def _is_marker(token: str, written: str) -> bool:
    if _BARRED.fullmatch(token) or _THINKING_OR_CALLS.fullmatch(token):
        return True
    return bool(_LETTER.search(token) and re.search(r"[^\w\s]", token)) and token in written


def _labels(turns: str, tokens: frozenset[str]) -> Iterator[tuple[str, re.Pattern[str]]]:
    """Find plain-text markers, such as "### Response:", in a template that has no special token between two turns."""
    for gap in after_sentinels(turns):
        if _TAG.search(gap) or any(token in gap for token in tokens):
            continue
        lines = gap.split("\n")
        for index, line in enumerate(lines):
            if label := line.strip():
                # A bare word is a marker only with the line breaks that the template gives it.
                before = r"(?m:^)" if index and line.startswith(label) else r"(?<!\w)" * label[0].isalnum()
                after = (r"(?=[ \t\r]*\n)" if index + 1 < len(lines) else r"(?!\w)") * label[-1].isalnum()
                yield label, re.compile(before + re.escape(label) + after)
