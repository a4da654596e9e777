"""The masks of many grammars in one batch, against llguidance's own for each."""

import numpy as np
import pytest

from tsllm.errors import RequestError
from tsllm.structured import masker
from tsllm.structured.grammar import GrammarCompiler
from tsllm.structured.reply_constraint import ReplyConstraint, ReplyRules
from tsllm.text.parsers.syntax import Thinking
from tsllm.text.tokenizer.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_text):
    return Tokenizer(tiny_text)


def ids_in(mask):
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(bytes(mask), np.uint8), bitorder="little")).tolist())


@pytest.mark.parametrize(("threads", "more"), [(1, -3), (2, 45)])  # a model may have fewer tokens, or padding
def test_each_constraint_gets_its_own_mask_or_its_own_error(threads, more, tokenizer, monkeypatch):
    monkeypatch.setattr(masker, "usable_threads", lambda: threads)
    vocab, end = tokenizer.backend.get_vocab_size() + more, tokenizer.named_id("eos_token")
    compiler = GrammarCompiler(tokenizer, vocab, [end])
    digits, text = compiler.regex("[0-9]*", "a"), compiler.regex("a.*", "b")
    within, failed, thinking = text.copy(), digits.copy(), Thinking("<think>", "</think>")
    within.advance(*tokenizer.encode("a", add_special_tokens=False))
    with pytest.raises(RequestError):
        failed.advance(*tokenizer.encode("a", add_special_tokens=False))

    def reply(*, is_thinking=False, **rules):
        return ReplyConstraint(ReplyRules(thinking, is_thinking, False, **rules), compiler, tokenizer)

    def alone(grammar):
        return {token for token in ids_in(grammar.copy().matcher.compute_bitmask()) if token < vocab}

    expected = [alone(digits), alone(within), alone(digits) | alone(text), set(range(vocab)) - {end}, alone(text)]
    batch = [digits.copy(), within, reply(format=digits, calls=text), reply(is_thinking=True, format=text), text.copy()]
    error, free, *masks = compiler.masker.masks([failed, reply(), *batch], vocab)
    assert isinstance(error, RequestError) and "cannot be followed" in str(error) and free is None
    assert [ids_in(mask) for mask in masks] == expected and end in expected[0]
    assert {len(mask) for mask in masks} == {-(-vocab // 8)}
