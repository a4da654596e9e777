"""Rows with a generation config's bans and warpers, beside plain ones, in the kernel and in the sampler that sorts."""

import pytest
import torch

from tsllm import SamplingParams
from tsllm.engine.generation import Generation
from tsllm.sampling.base import sample_row
from tsllm.sampling.gpu_sampler import GpuSampler
from tsllm.sampling.rules import Phrases, TokenRules
from tsllm.sampling.torch_sampler import TorchSampler
from tsllm.sampling.warpers import Warpers

KINDS = (
    {},
    {"rules": TokenRules(Phrases([((4, 9), 50.0)]))},
    {"rules": TokenRules(Phrases([((4,), 50.0)]), no_repeat_ngram_size=1)},
    {"warpers": Warpers(encoder_repetition_penalty=9.0)},
    {"warpers": Warpers(top_h=0.5, eta_cutoff=0.1)},
)


@pytest.mark.filterwarnings("ignore:.* encountered:RuntimeWarning")  # Triton's interpreter computes on padding too
def test_the_kernel_draws_the_same_tokens():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(2 * len(KINDS), 211, generator=torch.Generator().manual_seed(0))
    logits[:, 3], rows = 1.5, []
    for index in range(len(logits)):
        params = SamplingParams(seed=index, temperature=index % 2 * 0.8, repetition_penalty=1.2, top_p=0.9)
        generation = Generation([3, 4], params, 9, frozenset(), None, **KINDS[index // 2])
        rows.append(sample_row(index, generation, generation.tokens, logits.shape[1]))
    tokens, _ = GpuSampler().choose(logits.to(device), rows, [])
    assert tokens == TorchSampler().choose(logits, rows, [])[0]
    assert (tokens[2:4], 4 in tokens[4:6], tokens[6]) == ([9, 9], False, 3)
