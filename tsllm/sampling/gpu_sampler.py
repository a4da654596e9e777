"""The sampler for a GPU: one kernel for all rows, which reads the logits where they lie."""

import numpy as np
import torch

from tsllm.runners.gpu.kernels.adjusting import adjust
from tsllm.runners.gpu.kernels.sampling import sample
from tsllm.runners.transfers import upload, upload_joined
from tsllm.sampling.adjustments import Adjustments
from tsllm.sampling.base import SampleRow
from tsllm.sampling.torch_sampler import ROWS_AT_ONCE, TorchSampler, draw_options

BYTES_PER_LOGIT = 16  # of working memory, at most, for ROWS_AT_ONCE rows


class GpuSampler(TorchSampler):
    """Gives the tokens that TorchSampler does. Only rows with biases or penalties are copied first."""

    def _draw(self, logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
        tokens = torch.empty(len(sample_rows), dtype=torch.int32, device=logits.device)
        rows = np.array([row.row for row in sample_rows])
        requests = np.column_stack([rows, np.arange(len(rows)), draw_options(sample_rows)])
        changed = [at for at, row in enumerate(sample_rows) if row.bias is not None or row.generation.has_penalties]
        if len(changed) < len(rows):
            plain = np.delete(requests, changed, 0) if changed else requests
            sample(logits, upload(plain, logits.device, np.float64), tokens)
        slots = self.counts.update(sample_rows, logits) if changed else {}
        for first in range(0, len(changed), ROWS_AT_ONCE):
            some = changed[first : first + ROWS_AT_ONCE]
            own = requests[some]
            own[:, 0] = np.arange(len(some))
            copies = self.adjusted(logits, [sample_rows[at] for at in some], slots)
            sample(copies, upload(own, logits.device, np.float64), tokens)
        return tokens

    def _adjust(self, logits: torch.Tensor, adjustments: Adjustments) -> torch.Tensor:
        (requests, masks, entries, tokens), device = adjustments, logits.device
        joined = upload_joined(masks, device, torch.uint8), upload_joined(entries, device, torch.int32)
        listed = upload(tokens, device, np.int32)
        return adjust(logits, upload(requests, device, np.float64), *joined, listed, self.counts.table)
