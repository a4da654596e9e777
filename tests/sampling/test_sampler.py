"""Both samplers against transformers' logits processors."""

from array import array

import numpy as np
import pytest
import torch
from transformers import generation as hf

from tsllm import SamplingParams
from tsllm.engine.generation import Generation
from tsllm.native.runtime import Runtime
from tsllm.sampling.base import PromptRow, SampleRow
from tsllm.sampling.bias import Bias, mask_of
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.sampling.torch_sampler import TorchSampler

PROMPT, OUTPUT, DRAWS = [3, 700, 700], [1202, 1202, 3, 40], 8000
LOGITS = np.random.default_rng(0).normal(0, 2, (1, 1203)).astype(np.float32)
LOGITS[0, [3, 40, 700, 1202]] = 7, -1, 6.5, 7.5


def generation(**options):
    return Generation(PROMPT, SamplingParams(**options), 9, frozenset(), None)


@pytest.fixture(params=["native", "torch"])
def draw(request):
    def tokens(logits, count, **options):
        draws = [SampleRow(0, generation(seed=i, **options), array("i", PROMPT + OUTPUT)) for i in range(count)]
        sampler = NativeSampler(Runtime()) if request.param == "native" else TorchSampler()
        return list(sampler.choose(torch.tensor(logits), draws, [])[0])

    return tokens


def expected_probabilities(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, **additive):
    ids = torch.tensor([PROMPT + OUTPUT])
    scores = hf.RepetitionPenaltyLogitsProcessor(repetition_penalty)(ids, torch.tensor(LOGITS))
    for token in set(OUTPUT):
        scores[0, token] -= additive.get("presence_penalty", 0) + additive.get("frequency_penalty", 0) * OUTPUT.count(
            token
        )
    for step in (
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or 10**6),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ):
        scores = step(ids, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 7},
        {"top_k": 700, "temperature": 2.0},
        {"top_p": 0.6},
        {"top_p": 0.05},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"top_k": 30, "top_p": 0.8, "min_p": 0.02, "temperature": 1.5},
        {"repetition_penalty": 1.3},
        {"presence_penalty": 1.0},
        {"frequency_penalty": -0.4, "top_p": 0.9},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution(draw, options):
    expected = expected_probabilities(**options)
    counts = np.bincount(draw(LOGITS, DRAWS, **options), minlength=len(expected))
    assert not counts[expected == 0].any()
    assert (abs(counts - DRAWS * expected) <= 4.5 * np.sqrt(DRAWS * expected) + 3).all()
    assert abs(np.cumsum(counts / DRAWS - expected)).max() < 0.025


def test_greedy_takes_the_first_of_the_best(draw):
    logits = np.zeros((1, 5000), np.float32)
    logits[0, [7, 1500, 4999]] = np.nan, 2, 2
    assert draw(logits, 1, temperature=0) == draw(logits, 1, top_p=0) == draw(logits, 1, top_k=1) == [1500]


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
def test_logits_that_allow_nothing_give_no_token(draw, value):
    assert draw(np.full((1, 1203), value, np.float32), 1, top_p=0.5) == [-1]


def test_the_two_samplers_report_and_ban_alike():
    logits, history = np.random.default_rng(1).normal(0, 2, (4, 300)).astype(np.float32), array("i", [1, 2, 3])
    ban = Bias(mask_of([17], 300))
    draws = [
        SampleRow(0, generation(temperature=0, logprobs=3), history),
        SampleRow(2, generation(temperature=0), history),
        SampleRow(3, generation(logprob_token_ids=[9, 4]), history, ban),
    ]
    scores = [PromptRow(1, generation(prompt_logprobs=2), 5)]
    tokens, reports = TorchSampler().choose(torch.tensor(logits), draws, scores)
    expected_tokens, expected = NativeSampler(Runtime()).choose(logits, draws, scores)
    assert (tokens, tokens[2], reports.keys()) == (list(expected_tokens), 17, expected.keys())
    for row, report in reports.items():
        assert (report.token_id, list(report.top)) == (expected[row].token_id, list(expected[row].top))
        assert [report.logprob, *report.top.values()] == pytest.approx(
            [expected[row].logprob, *expected[row].top.values()], abs=1e-5
        )


def test_a_seeded_token_on_the_device_does_not_depend_on_its_neighbours():
    logits, history = torch.tensor(LOGITS), array("i", PROMPT)
    draws = [SampleRow(0, generation(seed=i, temperature=2), history) for i in range(50)]
    neighbour = SampleRow(0, generation(top_p=0.3, presence_penalty=1), history)
    assert TorchSampler().choose(logits, draws, [])[0] == TorchSampler().choose(logits, [neighbour, *draws], [])[0][1:]
