"""The sampler for a card: one kernel for all rows, which reads the logits where they lie."""

import numpy as np
import torch

from tsllm.errors import UnsuitedError
from tsllm.runners.gpu.kernels.sampling import sample
from tsllm.runners.transfers import upload
from tsllm.sampling.base import SampleRow
from tsllm.sampling.torch_sampler import ROWS_AT_ONCE, TorchSampler, adjusted, draw_options, is_adjusted, sorted_draw

BYTES_PER_LOGIT = 16  # of working memory, at most, for ROWS_AT_ONCE rows
# temperature, top_k (0 for all), top_p and min_p
_CHECKED = ((0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1.3, 0, 0.9, 0), (1, 20, 0.8, 0.02), (2, 0, 1, 0.1))


class GpuSampler(TorchSampler):
    """Gives the tokens that TorchSampler does. Only rows with biases or penalties are copied first."""

    def _draw(self, logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
        tokens, vocab = torch.empty(len(sample_rows), dtype=torch.int32, device=logits.device), logits.shape[1]
        plain, changed = [], []
        for place, row in enumerate(sample_rows):
            if is_adjusted(row):
                changed.append((place, row))
            else:
                plain.append((row.row, place, *draw_options(row, vocab)))
        if plain:
            sample(logits, upload(plain, logits.device, np.float64), tokens)
        for at in range(0, len(changed), ROWS_AT_ONCE):
            some = changed[at : at + ROWS_AT_ONCE]
            requests = [(index, place, *draw_options(row, vocab)) for index, (place, row) in enumerate(some)]
            sample(adjusted(logits, [row for _, row in some]), upload(requests, logits.device, np.float64), tokens)
        return tokens

    @staticmethod
    def confirm(like: torch.Tensor) -> None:
        """Raise UnsuitedError unless the kernel draws as its twin does, from logits laid out like this row."""
        vocab, random = like.shape[1], torch.Generator().manual_seed(0)
        options = [(t, min(k or vocab, vocab), p, m, u) for t, k, p, m in _CHECKED for u in (0.23, 0.87)]
        logits = like.new_empty((len(options), like.stride(0)))[:, :vocab]
        logits.copy_(6 * torch.randn(logits.shape, generator=random))
        expected = sorted_draw(logits.float().cpu().clone(), options)
        requests = upload([(row, row, *own) for row, own in enumerate(options)], like.device, np.float64)
        for given in (logits, logits.float().contiguous()):
            sample(given, requests, tokens := torch.empty(len(options), dtype=torch.int32, device=like.device))
            if (tokens.cpu() != expected).sum() > 1:  # a draw may fall on the edge between two tokens
                raise UnsuitedError("its sampling kernel differs from the plain twin")
