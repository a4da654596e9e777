"""Logits to tokens on the device that holds them. The host waits for it once a step, for the results."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tsllm.runners.transfers import download, upload
from tsllm.sampling.adjustments import Adjustments, adjust_plainly
from tsllm.sampling.base import PendingTokens, PromptRow, SampleRow, warp
from tsllm.sampling.logprobs import FLOOR, Logprob
from tsllm.sampling.params import MAX_LOGPROBS
from tsllm.sampling.token_counts import TokenCounts

ROWS_AT_ONCE = 128
_SEED_AND_LENGTH = struct.Struct("<QQ")
BYTES_PER_LOGIT = 64  # of working memory, at most, for that many rows
_WEIGHT_UNITS = 2.0**36  # whole numbers add up exactly in any order, so a token of no weight is never drawn


class TorchSampler:
    """In plain torch, with a sort for top_k and top_p."""

    def __init__(self) -> None:
        self.counts = TokenCounts()  # a loader that plans a GPU's memory reserves them

    def choose(
        self, logits: torch.Tensor, sample_rows: list[SampleRow], scores: list[PromptRow]
    ) -> tuple[Sequence[int], dict[int, Logprob]]:
        return self.start(logits, sample_rows, scores).collect()

    def start(self, logits: torch.Tensor, sample_rows: list[SampleRow], scores: list[PromptRow]) -> PendingTokens:
        if not sample_rows and not scores:
            return PendingTokens(None, lambda: ([], {}))
        requests: list[SampleRow | PromptRow] = [*sample_rows, *scores]
        wanted = [i for i, row in enumerate(sample_rows) if row.generation.is_scored]
        listed = [list(sample_rows[i].generation.params.logprob_token_ids) for i in wanted] + [[]] * len(scores)
        wanted += range(len(sample_rows), len(requests))
        best, width = min(MAX_LOGPROBS, logits.shape[1]), max(map(len, listed), default=0)
        with torch.inference_mode():
            results = drawn = self._draw(logits, sample_rows)
            if wanted:
                tokens = torch.cat([drawn.long(), _upload([score.token for score in scores], logits, np.int64)])
                parts = [tokens.double()]
                for at in range(0, len(wanted), ROWS_AT_ONCE):
                    some, lists = wanted[at : at + ROWS_AT_ONCE], listed[at : at + ROWS_AT_ONCE]
                    rows = _upload([requests[i].row for i in some], logits, np.int64)
                    own = tokens[_upload(some, logits, np.int64), None].clamp(min=0)
                    others = _upload([each + [0] * (width - len(each)) for each in lists], logits, np.int64)
                    parts.append(_logprobs(logits, rows, torch.cat([own, others], 1), best).flatten())
                for at in range(0, len(scores), ROWS_AT_ONCE):
                    parts.append(_ranks(logits, scores[at : at + ROWS_AT_ONCE]))
                results = torch.cat(parts)
            wait = download(results)

        def collect() -> tuple[Sequence[int], dict[int, Logprob]]:
            numbers = wait()
            chosen, reports = numbers[: len(requests)].astype(int).tolist(), {}
            if wanted:
                end = len(numbers) - len(scores)
                rows = numbers[len(requests) : end].reshape(-1, 1 + width + 2 * best)
                ranks = [None] * len(sample_rows) + numbers[end:].astype(int).tolist()
                counts = [sample_rows[i].generation.params.logprobs or 0 for i in wanted if i < len(sample_rows)]
                counts += [score.generation.params.prompt_logprobs or 0 for score in scores]
                ranked = zip(*_ranked(rows[:, -best:], rows[:, -2 * best : -best], max(counts)), strict=True)
                for i, ids, count, own, (best_ids, values) in zip(
                    wanted, listed, counts, rows[:, : 1 + width].tolist(), ranked, strict=True
                ):
                    top = dict(zip(ids, own[1:], strict=False) if ids else zip(best_ids[:count], values, strict=False))
                    reports[requests[i].row] = Logprob(chosen[i], own[0], top, ranks[i])
            return chosen[: len(sample_rows)], reports

        return PendingTokens(drawn, collect)

    def _draw(self, logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
        parts, slots = [logits.new_empty(0, dtype=torch.int64)], self.counts.update(sample_rows, logits)
        for at in range(0, len(sample_rows), ROWS_AT_ONCE):
            some = sample_rows[at : at + ROWS_AT_ONCE]
            parts.append(sorted_draw(self.adjusted(logits, some, slots), draw_options(some)))
        return torch.cat(parts)

    def adjusted(self, logits: torch.Tensor, sample_rows: list[SampleRow], slots: dict[int, int]) -> torch.Tensor:
        """A copy of their logits in float32, with their biases, penalties and warpers."""
        x = self._adjust(logits, Adjustments.of(sample_rows, slots))
        if warped := [i for i, row in enumerate(sample_rows) if row.generation.warpers]:
            places = _upload(warped, x, np.int64)
            rows = download(x[places])()  # only for these does the host wait
            for i, row in zip(warped, rows, strict=True):
                warp(row, sample_rows[i])
            x.index_copy_(0, places, _upload(rows, x))
        return x

    def _adjust(self, logits: torch.Tensor, adjustments: Adjustments) -> torch.Tensor:
        return adjust_plainly(logits, adjustments, self.counts.table)


def _upload(values: Any, like: torch.Tensor, dtype: type = np.float32) -> torch.Tensor:
    return upload(values, like.device, dtype)


def _logprobs(logits: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor, best: int) -> torch.Tensor:
    """For each row: those of `ids`, then the best ones, then the ids of the best."""
    logprobs = logits[rows].float().log_softmax(-1).nan_to_num(FLOOR).clamp(min=FLOOR)
    top = logprobs.topk(best)
    return torch.cat([logprobs.gather(1, ids).double(), top.values.double(), top.indices.double()], 1)


def _ranks(logits: torch.Tensor, scores: list[PromptRow]) -> torch.Tensor:
    rows, tokens = _upload([(score.row, score.token) for score in scores], logits, np.int64).T
    return (logits[rows] >= logits[rows, tokens][:, None]).sum(1).double()


def _ranked(ids: np.ndarray, logprobs: np.ndarray, count: int) -> tuple[list[list[int]], list[list[float]]]:
    """The first so many of each row, the best first, and equal ones in the order of their ids."""
    order = np.lexsort((ids, -logprobs))[:, :count]
    return np.take_along_axis(ids, order, 1).astype(int).tolist(), np.take_along_axis(logprobs, order, 1).tolist()


def draw_options(sample_rows: list[SampleRow]) -> np.ndarray:
    """For each row, in float64: temperature (0 is greedy), top_k, top_p, min_p and a uniform number."""
    keys = [_SEED_AND_LENGTH.pack(row.generation.seed, len(row.history)) for row in sample_rows]
    noise = np.frombuffer(b"".join([hashlib.blake2b(key, digest_size=8).digest() for key in keys]), "<u8")
    filters = np.frombuffer(b"".join([row.generation.draw_params.filters for row in sample_rows])).reshape(-1, 4)
    return np.column_stack([filters, (noise >> 11) * 2.0**-53])


def sorted_draw(x: torch.Tensor, options: np.ndarray) -> torch.Tensor:
    """A token for each row, or -1. It changes `x`."""
    top, tokens = x.nan_to_num_(-torch.inf, torch.inf, -torch.inf).max(-1)
    if len(sampled := np.flatnonzero(options[:, 0])):
        rows = _upload(sampled, x, np.int64)
        tokens.index_copy_(0, rows, _sample(x[rows] - top[rows, None], options[sampled]))
    return tokens.masked_fill_(~top.isfinite(), -1)


def _sample(shifted: torch.Tensor, options: np.ndarray) -> torch.Tensor:
    """The best of each row is 0. Tokens are drawn in the order of their ids, whatever the other rows ask for."""
    vocab = shifted.shape[1]
    temperature, top_k_, top_p, min_p, uniform_ = _upload(options, shifted, np.float64).T[..., None]
    weights = ((shifted / temperature.float()).exp().nan_to_num(0, 0) * _WEIGHT_UNITS).long()
    least = (min_p * _WEIGHT_UNITS).long()
    if (options[:, 1:3] < (vocab, 1)).any():
        ranked = weights.sort(descending=True).values
        kth = ranked.gather(1, top_k_.long().clamp(max=vocab) - 1)
        mass = ranked.masked_fill(ranked < kth, 0).cumsum(-1)
        last = torch.searchsorted(mass, (top_p * mass[:, -1:]).ceil().long()).clamp(max=vocab - 1)
        least = least.maximum(kth).maximum(ranked.gather(1, last))
    mass = weights.masked_fill_(weights < least, 0).cumsum(-1)
    target = (uniform_ * mass[:, -1:]).long().minimum(mass[:, -1:] - 1)
    return torch.searchsorted(mass, target, right=True).squeeze(1)
