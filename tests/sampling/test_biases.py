"""Sparse biases, packed masks and counts that are kept between steps, against whole rows that are made afresh."""

import random
from array import array

import numpy as np
import pytest
import torch

from tsllm import SamplingParams
from tsllm.engine.generation import Generation
from tsllm.errors import RequestError
from tsllm.sampling.base import draft_row, sample_row
from tsllm.sampling.bias import mask_of
from tsllm.sampling.gpu_sampler import GpuSampler
from tsllm.sampling.masks import prepare_masks
from tsllm.sampling.rules import Phrases, TokenRules
from tsllm.sampling.torch_sampler import TorchSampler


class Only:
    """A constraint that allows the same tokens for ever."""

    def __init__(self, ids):
        self.ids, self.masker, self.num_masks = ids, self, 0

    def masks(self, constraints, vocab_size):
        self.num_masks += 1
        return [None if self.ids is None else mask_of(self.ids, vocab_size)]


def random_generation(chance, vocab):
    """Its lists are drawn from a few tokens, so that they overlap, and often leave none."""
    pool = [*chance.sample(range(vocab - 1), 11), vocab - 1]

    def some(most=4):
        return chance.sample(pool, chance.randint(1, most))

    def maybe(**options):
        return {name: value for name, value in options.items() if chance.random() < 0.35}

    params = maybe(
        logit_bias={token: chance.uniform(-9, 9) for token in some()},
        min_tokens=2,
        repetition_penalty=1.3,
        presence_penalty=0.7,
        frequency_penalty=-0.3,
    )
    rules = maybe(
        phrases=Phrases((some(2), chance.choice([-np.inf, chance.uniform(-9, 9)])) for _ in range(20)),
        bad_words=Phrases.banned(some(2) for _ in range(8)),
        allowed_token_ids=np.array(some()),
        begin_suppress_tokens=some(),
        no_repeat_ngram_size=chance.randint(1, 3),
        forced_eos_token_id=pool[0],
    )
    constraint = chance.choice([None, None, None, Only(None), Only(some()), Only(some(12))])
    rules = TokenRules(**rules) if rules and chance.random() < 0.7 else None
    prompt = chance.choices(pool, k=9)
    return Generation(prompt, SamplingParams(**params), 4, frozenset(some()), None, constraint, rules=rules), pool


def whole_bias(generation, history, vocab):
    """None if the request must fail."""
    rules, constraint, prompt = generation.rules or TokenRules(), generation.constraint, generation.num_prompt_tokens
    bias = np.zeros(vocab, np.float32)

    def ban_unless_last(ids):
        if np.delete(bias, ids).max() > -np.inf:
            bias[ids] = -np.inf

    for allowed in (rules.allowed_token_ids, constraint and constraint.ids):
        if allowed is not None:
            bias[np.setdiff1d(range(vocab), allowed)] = -np.inf
    for token, amount in generation.params.logit_bias.items():
        bias[token] += np.float32(amount)
    if words := rules.bad_words:
        for ids, _ in words.single_tokens() + words.completions(history, prompt):
            bias[ids] = -np.inf
    if len(history) - prompt < (generation.params.min_tokens or 0):
        if constraint:
            ban_unless_last(list(generation.stop_token_ids))
        else:
            bias[list(generation.stop_token_ids)] = -np.inf
    forced = rules.forced(len(history), prompt + generation.max_tokens)
    if forced is not None and not constraint and bias[forced] > -np.inf:
        return np.where(np.arange(vocab) == forced, 0, -np.inf).astype(np.float32)
    for ids, amounts in rules.phrases.single_tokens() + rules.phrases.completions(history) if rules.phrases else ():
        bias[ids] += amounts
    if bias.max() == -np.inf:
        return None
    ban_unless_last(rules.avoided(history, prompt))
    return bias


def penalized(logits, generation, history):
    repetition, presence, frequency = generation.params.penalties
    for token in set(history):
        count, value = history[generation.num_prompt_tokens :].count(token), logits[token]
        value = value / np.float32(repetition) if value > 0 else value * np.float32(repetition)
        logits[token] = value - np.float32(count * frequency + (count > 0) * presence)
    return logits


@pytest.mark.parametrize("vocab", [13, 1203])  # a few bans are a mask in one, and a list in the other
def test_a_rows_bias_is_the_sum_of_its_rules(vocab):
    chance, failures = random.Random(vocab), 0
    for _ in range(500):
        generation, pool = random_generation(chance, vocab)
        for _ in range(generation.max_tokens):
            expected = whole_bias(generation, history := generation.tokens, vocab)
            got, narrow = np.zeros(vocab, np.float32), np.zeros(vocab - 4, np.float32)
            if bias := draft_row(0, generation, history, vocab, len(narrow)).bias:
                bias.add_to(narrow)
            if expected is None:
                with pytest.raises(RequestError, match="No token may come next"):
                    sample_row(0, generation, history, vocab)
                assert narrow.max() == -np.inf
                failures += 1
                break
            if bias := sample_row(0, generation, history, vocab).bias:
                bias.add_to(got)
            assert np.array_equal(got, expected) and np.array_equal(narrow, expected[: len(narrow)])
            generation.append(chance.choice(pool))
    assert failures > 10


@pytest.mark.filterwarnings("ignore:.* encountered:RuntimeWarning")  # Triton's interpreter computes on padding too
@pytest.mark.parametrize(("kind", "steps"), [(TorchSampler, 150), (GpuSampler, 15)])
def test_rows_keep_their_bits_while_sequences_come_and_go_and_drafts_are_rejected(kind, steps):
    chance, vocab, sampler, slots = random.Random(0), 203, kind(), 3
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    sampler.counts.reserve(slots, vocab, device)
    table, live = sampler.counts.table, [random_generation(chance, vocab) for _ in range(6)]
    for step in range(steps):
        live[chance.randrange(len(live))] = random_generation(chance, vocab)
        rows, running = [], chance.sample(live, slots)  # the others are preempted, and may lose their slots
        for generation, pool in running:
            drafts = array("i", chance.choices(pool, k=chance.randint(0, 2)))
            histories = [generation.tokens, *(generation.tokens + drafts[: at + 1] for at in range(len(drafts)))]
            for history in (each for each in histories if whole_bias(generation, each, vocab) is not None):
                rows.append(sample_row(len(rows), generation, history, vocab))
        logits = torch.randn(len(rows), vocab, generator=torch.Generator().manual_seed(step)).to(device)
        got = sampler.adjusted(logits, rows, sampler.counts.update(rows, logits)).cpu().numpy()
        for own, raw, (_, generation, history, _) in zip(got, logits.cpu().numpy(), rows, strict=True):
            assert np.array_equal(own, penalized(raw + whole_bias(generation, history, vocab), generation, history))
        for generation, pool in running:
            generation.tokens.extend(chance.choices(pool, k=chance.randint(1, 3)))
    assert sampler.counts.table is table


def test_a_step_sends_only_the_new_tokens(monkeypatch):
    generation = Generation([5] * 999, SamplingParams(presence_penalty=1), 9, frozenset(), None)
    sampler, logits, sent = TorchSampler(), torch.zeros(1, 9), []
    upload = lambda values, *_: sent.append(len(values)) or torch.tensor(values)  # noqa: E731
    monkeypatch.setattr("tsllm.sampling.token_counts.upload", upload)
    for token in (3, 4, 5):
        sampler.choose(logits, [sample_row(0, generation, generation.tokens, 9)], [])
        generation.append(token)
    assert sent == [999, 1, 1]


def test_a_mask_that_was_computed_ahead_serves_one_token():
    generation = Generation([1], SamplingParams(), 9, frozenset(), None, constraint := Only([2]))
    prepare_masks([generation], 8)
    constraint.ids = [3]
    assert [sample_row(0, generation, generation.tokens, 8).bias.allowed[0] for _ in range(2)] == [1 << 2, 1 << 3]
    assert constraint.num_masks == 2


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_repeated_ngrams_are_found(size):
    history = array("i", random.Random(size).choices(range(3), k=40))
    for end in range(1, len(history)):
        tokens = history[:end]
        grams = [tokens[at : at + size] for at in range(end - size + 1)]
        expected = {gram[-1] for gram in grams if gram[:-1] == tokens[end - size + 1 :]}
        assert set(TokenRules(no_repeat_ngram_size=size).avoided(tokens, 0)) == expected
