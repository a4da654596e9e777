"""The sampler for a GPU: one kernel for all rows, which reads the logits where they lie."""

import numpy as np
import torch

from tsllm.runners.gpu.kernels.sampling import sample
from tsllm.runners.transfers import upload
from tsllm.sampling.base import SampleRow
from tsllm.sampling.torch_sampler import ROWS_AT_ONCE, TorchSampler, adjusted, draw_options

BYTES_PER_LOGIT = 16  # of working memory, at most, for ROWS_AT_ONCE rows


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
