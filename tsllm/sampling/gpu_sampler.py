"""The sampler for a card: one kernel for all rows, which reads the logits where they lie."""

import numpy as np
import torch

from tsllm.errors import UnsuitedError
from tsllm.runners.gpu.kernels.sampling import sample
from tsllm.runners.transfers import upload
from tsllm.sampling.base import SampleRow
from tsllm.sampling.torch_sampler import ROWS_AT_ONCE, TorchSampler, adjusted, draw_options, sorted_draw

BYTES_PER_LOGIT = 16  # of working memory, at most, for ROWS_AT_ONCE rows
# temperature, top_k (0 for all), top_p and min_p
_CHECKED = ((0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1.3, 0, 0.9, 0), (1, 20, 0.8, 0.02), (2, 0, 1, 0.1))


class GpuSampler(TorchSampler):
    """Gives the tokens that TorchSampler does. Only rows with biases or penalties are copied first."""

    def _draw(self, logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
        tokens = torch.empty(len(sample_rows), dtype=torch.int32, device=logits.device)
        rows = np.array([row.row for row in sample_rows])
        requests = np.column_stack([rows, np.arange(len(rows)), draw_options(sample_rows)])
        changed = [
            at for at, row in enumerate(sample_rows) if row.bias is not None or row.generation.params.has_penalties
        ]
        if len(changed) < len(rows):
            sample(logits, upload(np.delete(requests, changed, 0), logits.device, np.float64), tokens)
        for first in range(0, len(changed), ROWS_AT_ONCE):
            some = changed[first : first + ROWS_AT_ONCE]
            requests[some, 0] = np.arange(len(some))
            copies = adjusted(logits, [sample_rows[at] for at in some])
            sample(copies, upload(requests[some], logits.device, np.float64), tokens)
        return tokens

    @staticmethod
    def confirm(like: torch.Tensor) -> None:
        """Raise UnsuitedError unless the kernel draws as its twin does, from logits laid out like this row."""
        vocab, random = like.shape[1], torch.Generator().manual_seed(0)
        options = [(t, k or vocab, p, m, u) for t, k, p, m in _CHECKED for u in (0.23, 0.87)]
        logits = like.new_empty((len(options), like.stride(0)))[:, :vocab]
        logits.copy_(6 * torch.randn(logits.shape, generator=random))
        expected = sorted_draw(logits.float().cpu().clone(), np.array(options))
        requests = upload([(row, row, *own) for row, own in enumerate(options)], like.device, np.float64)
        for given in (logits, logits.float().contiguous()):
            sample(given, requests, tokens := torch.empty(len(options), dtype=torch.int32, device=like.device))
            if (tokens.cpu() != expected).sum() > 1:  # a draw may fall on the edge between two tokens
                raise UnsuitedError("its sampling kernel differs from the plain twin")
