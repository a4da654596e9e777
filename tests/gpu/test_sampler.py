"""The kernel against the sampler that sorts."""

import random

import pytest
import torch

from support.gpus import Trace
from tsllm import SamplingParams
from tsllm.engine.generation import Generation
from tsllm.sampling.base import PromptRow, SampleRow
from tsllm.sampling.bias import Bias, mask_of
from tsllm.sampling.gpu_sampler import GpuSampler
from tsllm.sampling.torch_sampler import TorchSampler

OPTIONS = {
    "temperature": [0, 0.01, 0.7, 1, 5],
    "top_k": [None, 1, 2, 50, 10**6],
    "top_p": [None, 0, 0.3, 0.95],
    "min_p": [None, None, 0.05, 1],
    "repetition_penalty": [None, None, 1.5],
    "frequency_penalty": [None, None, 1],
    "logprobs": [None, 2],
}


def row(index, bias=None, **options):
    generation = Generation([3, 4], SamplingParams(seed=index, **options), 9, frozenset(), None)
    generation.tokens.extend([4, 5])
    return SampleRow(index, generation, generation.tokens, bias)


@pytest.mark.parametrize(("vocab", "dtype"), [(211, torch.float32), (9001, torch.float16)], ids=str)
def test_it_draws_the_tokens_of_the_reference(vocab, dtype, device):
    chance = random.Random(0)
    logits = (4 * torch.randn(24, vocab + 5, generator=torch.Generator().manual_seed(0))).to(dtype)
    logits[::2] = logits[::2].round()  # with ties at every threshold
    bans = Bias(mask_of(range(0, vocab, 3), vocab))
    rows = [
        row(index, bans if index % 5 == 0 else None, **{key: chance.choice(values) for key, values in OPTIONS.items()})
        for index in range(1, 24)
    ]
    scores = [PromptRow(0, row(0, prompt_logprobs=1).generation, 7)]
    tokens, logprobs = GpuSampler().choose(logits.to(device)[:, :vocab], rows, scores)
    expected_tokens, expected = TorchSampler().choose(logits[:, :vocab], rows, scores)
    assert tokens == expected_tokens
    assert {key: each.logprob for key, each in logprobs.items()} == pytest.approx(
        {key: each.logprob for key, each in expected.items()}, abs=1e-4
    )


def test_logits_that_are_not_finite(device):
    logits = torch.full((4, 40), -torch.inf)
    logits[1], logits[2, 3], logits[3, 5:7] = torch.nan, torch.inf, torch.tensor([torch.nan, -1e30])
    assert GpuSampler().choose(logits.to(device), [row(index, top_p=0.5) for index in range(4)], [])[0] == [
        -1,
        -1,
        -1,
        6,
    ]


def test_starting_neither_sorts_nor_waits(device):
    logits = torch.randn(3, 100, device=device)
    rows = [row(0, top_k=5, top_p=0.9), row(1, repetition_penalty=1.2, logprobs=1), row(2, temperature=0)]
    with Trace() as trace:
        GpuSampler().start(logits, rows, [])
    assert trace.names.count("sample_kernel") == 2
    assert not any("sort" in name for name in trace.names)
