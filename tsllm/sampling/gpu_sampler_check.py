"""Checks at load that the GPU's sampling kernels give what the reference sampler in torch_sampler.py does.

Each test request draws the least likely token that its filters keep, with a random number just inside one end of that
token's interval. If the kernel keeps one token too many or too few, or has a wrong weight, the interval moves away from
one of the two numbers.
"""

from array import array

import numpy as np
import torch

from tsllm.errors import UnsuitedError
from tsllm.runners.gpu.kernels.sampling import sample
from tsllm.runners.transfers import upload
from tsllm.sampling.base import SampleRow
from tsllm.sampling.bias import Bias, entries_of, mask_of
from tsllm.sampling.gpu_sampler import GpuSampler
from tsllm.sampling.params import SamplingParams
from tsllm.sampling.sequence import SampledSequence
from tsllm.sampling.torch_sampler import TorchSampler, sorted_draw

# temperature, top_k (0 for all), top_p and min_p
CHECKED = ((0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1.3, 0, 0.9, 0), (1, 20, 0.8, 0.02), (2, 0, 1, 0.4))
_LIKELY = 48  # tokens in a row; all others lie far below them
_ENDS = (0.02, 0.98)
_LISTED = 300  # tokens with a bias, and with a ban: more than the kernel takes at once


def confirm_sampler(like: torch.Tensor) -> None:
    """Raise UnsuitedError unless the kernels do as their references do, on logits laid out like this row."""
    _confirm_draws(like)
    _confirm_adjustments(like)


def _confirm_draws(like: torch.Tensor) -> None:
    vocab, random = like.shape[1], torch.Generator().manual_seed(0)
    rows, options = [], []
    for number, (temperature, top_k, top_p, min_p) in enumerate(CHECKED):
        row = (torch.randn(vocab, generator=random) - 20).to(like.dtype).float()
        likely = torch.randperm(vocab, generator=random)[:_LIKELY]
        if vocab - 1 not in likely:
            likely[number] = vocab - 1
        row[likely] = 1 - torch.arange(len(likely)) / 16
        filters = temperature, top_k or vocab, top_p, min_p
        rows += [row] * len(_ENDS)
        options += [(*filters, uniform) for uniform in _uniforms(row, likely, *filters)]
    logits = like.new_empty((len(rows), like.stride(0)))[:, :vocab].copy_(torch.stack(rows))
    expected = sorted_draw(torch.stack(rows), np.array(options)).flip(0)
    requests = [(row, len(rows) - 1 - row, *own) for row, own in enumerate(options)]
    for given in (logits, logits.float().contiguous())[: 1 + (logits.dtype != torch.float32)]:
        tokens = torch.full((len(rows),), -1, dtype=torch.int32, device=like.device)
        sample(given, upload(requests[1:] + requests[:1], like.device, np.float64), tokens)
        if (tokens.cpu() != expected).any():
            raise UnsuitedError("its sampling kernel differs from the reference")


def _confirm_adjustments(like: torch.Tensor) -> None:
    """One row has penalties, one a bias, and one both, after draft tokens. All of their lists overlap."""
    vocab, random = like.shape[1], np.random.default_rng(0)
    expected = torch.from_numpy(random.normal(0, 4, (3, vocab))).to(like.dtype)
    logits = like.new_empty((3, like.stride(0)))[:, :vocab].copy_(expected)
    pool = np.append(random.permutation(vocab - 1)[: 3 * _LISTED], vocab - 1)

    def bias() -> Bias:
        ids = random.permutation(pool)[:_LISTED]
        entries = entries_of(ids, random.normal(0, 9, len(ids)))
        allowed = mask_of(np.flatnonzero(random.random(vocab) < 0.8), vocab)
        return Bias(allowed, entries, random.choice(pool, min(_LISTED, vocab // 3)).tolist())

    def row(number: int, params: SamplingParams, bias: Bias | None, drafts: int) -> SampleRow:
        prompt, output, drafted = (random.choice(pool, size).tolist() for size in (_LISTED, _LISTED, drafts))
        sequence = SampledSequence([*prompt, vocab - 1], params, 1, frozenset(), None, None, None)
        sequence.tokens.extend(output)
        return SampleRow(number, sequence, sequence.tokens + array("i", drafted), bias)

    penalties = SamplingParams(repetition_penalty=1.3, presence_penalty=0.7, frequency_penalty=-0.3)
    rows = [row(2, penalties, None, 0), row(0, SamplingParams(), bias(), 0), row(1, penalties, bias(), 8)]
    got, right = (
        sampler.adjusted(given, rows, sampler.counts.update(rows, given)).cpu()
        for sampler, given in ((GpuSampler(), logits), (TorchSampler(), expected))
    )
    if not torch.allclose(got, right, rtol=1e-6, atol=1e-5):
        raise UnsuitedError("its kernel for biases and penalties differs from the reference")


def _uniforms(
    row: torch.Tensor, likely: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> list[float]:
    """`likely` has the likely tokens, from the best down."""
    weights = ((row.double() - row.max()) / (temperature or 1)).exp()
    ranked = weights.sort(descending=True).values[:top_k]
    nucleus = ranked[ranked.cumsum(0) - ranked < top_p * ranked.sum()]
    weights[weights < max(float(nucleus[-1]), min_p)] = 0
    token = int(likely[weights[likely] > 0][-1])
    return [float((weights[:token].sum() + end * weights[token]) / weights.sum()) for end in _ENDS]
