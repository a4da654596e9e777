"""Logits to tokens on the device that holds them. The host waits for it once a step, for the results."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tsllm.runners.transfers import download, upload
from tsllm.sampling.base import PendingTokens, PromptRow, SampleRow, warp
from tsllm.sampling.logprobs import FLOOR, Logprob
from tsllm.sampling.params import MAX_LOGPROBS

ROWS_AT_ONCE = 128
_SEED_AND_LENGTH = struct.Struct("<QQ")
BYTES_PER_LOGIT = 64  # of working memory, at most, for that many rows
_WEIGHT_UNITS = 2.0**36  # whole numbers add up exactly in any order, so a token of no weight is never drawn


class TorchSampler:
    """In plain torch, with a sort for top_k and top_p."""

    def choose(
        self, logits: torch.Tensor, sample_rows: list[SampleRow], scores: list[PromptRow]
    ) -> tuple[Sequence[int], dict[int, Logprob]]:
        return self.start(logits, sample_rows, scores).collect()

    def start(self, logits: torch.Tensor, sample_rows: list[SampleRow], scores: list[PromptRow]) -> PendingTokens:
        if not sample_rows and not scores:
            return PendingTokens(None, lambda: ([], {}))
        requests: list[SampleRow | PromptRow] = [*sample_rows, *scores]
        wanted = [i for i, row in enumerate(sample_rows) if row.is_scored]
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
                    rows = logits[_upload([requests[i].row for i in some], logits, np.int64)]
                    own = tokens[_upload(some, logits, np.int64), None].clamp(min=0)
                    others = _upload([each + [0] * (width - len(each)) for each in lists], logits, np.int64)
                    parts.append(_logprobs(rows, torch.cat([own, others], 1), best).flatten())
                results = torch.cat(parts)
            wait = download(results)

        def collect() -> tuple[Sequence[int], dict[int, Logprob]]:
            numbers = wait()
            chosen, reports = numbers[: len(requests)].astype(int).tolist(), {}
            rows = numbers[len(requests) :].reshape(-1, 1 + width + 2 * best)
            for i, ids, row in zip(wanted, listed, rows, strict=True):
                params = requests[i].generation.params
                if ids:
                    top = dict(zip(ids, row[1:].tolist(), strict=False))
                else:
                    pairs = zip(row[-best:].astype(int).tolist(), row[-2 * best : -best].tolist(), strict=True)
                    count = (params.logprobs if i < len(sample_rows) else params.prompt_logprobs) or 0
                    top = dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:count])
                reports[requests[i].row] = Logprob(chosen[i], float(row[0]), top)
            return chosen[: len(sample_rows)], reports

        return PendingTokens(drawn, collect)

    def _draw(self, logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
        parts = [logits.new_empty(0, dtype=torch.int64)]
        for at in range(0, len(sample_rows), ROWS_AT_ONCE):
            some = sample_rows[at : at + ROWS_AT_ONCE]
            parts.append(sorted_draw(adjusted(logits, some), draw_options(some)))
        return torch.cat(parts)


def _upload(values: Any, like: torch.Tensor, dtype: type = np.float32) -> torch.Tensor:
    return upload(values, like.device, dtype)


def _logprobs(rows: torch.Tensor, ids: torch.Tensor, best: int) -> torch.Tensor:
    """For each row: those of `ids`, then the best ones, then the ids of the best."""
    logprobs = rows.float().log_softmax(-1).nan_to_num(FLOOR).clamp(min=FLOOR)
    top = logprobs.topk(best)
    return torch.cat([logprobs.gather(1, ids).double(), top.values.double(), top.indices.double()], 1)


def draw_options(sample_rows: list[SampleRow]) -> np.ndarray:
    """For each row, in float64: temperature (0 is greedy), top_k, top_p, min_p and a uniform number."""
    keys = [_SEED_AND_LENGTH.pack(row.generation.seed, len(row.history)) for row in sample_rows]
    noise = np.frombuffer(b"".join([hashlib.blake2b(key, digest_size=8).digest() for key in keys]), "<u8")
    filters = np.frombuffer(b"".join([row.generation.draw_params.filters for row in sample_rows])).reshape(-1, 4)
    return np.column_stack([filters, (noise >> 11) * 2.0**-53])


def adjusted(logits: torch.Tensor, sample_rows: list[SampleRow]) -> torch.Tensor:
    """A copy of their logits in float32, with their biases and penalties."""
    x = logits[_upload([sample.row for sample in sample_rows], logits, np.int64)].float()
    if biased := {i: sample.bias for i, sample in enumerate(sample_rows) if sample.bias is not None}:
        distinct = {id(bias): bias for bias in biased.values()}  # rows may share one
        places = {key: place for place, key in enumerate(distinct)}
        own = _upload([places[id(bias)] for bias in biased.values()], x, np.int64)
        x.index_add_(0, _upload(list(biased), x, np.int64), _upload(list(distinct.values()), x)[own])
        if warped := [i for i in biased if sample_rows[i].generation.warpers]:  # only for these does the host wait
            places_of_rows = _upload(warped, x, np.int64)
            rows = download(x[places_of_rows])()
            for i, row in zip(warped, rows, strict=True):
                warp(row, sample_rows[i])
            x.index_copy_(0, places_of_rows, _upload(rows, x))
    _penalize(x, sample_rows)
    return x


def sorted_draw(x: torch.Tensor, options: np.ndarray) -> torch.Tensor:
    """A token for each row, or -1. It changes `x`."""
    top, tokens = x.nan_to_num_(-torch.inf, torch.inf, -torch.inf).max(-1)
    if len(sampled := np.flatnonzero(options[:, 0])):
        rows = _upload(sampled, x, np.int64)
        tokens.index_copy_(0, rows, _sample(x[rows] - top[rows, None], options[sampled]))
    return tokens.masked_fill_(~top.isfinite(), -1)


def _penalize(x: torch.Tensor, sample_rows: list[SampleRow]) -> None:
    """Repetition counts the prompt too; presence and frequency count only the output."""
    places, amounts = [], []
    for row, sample in enumerate(sample_rows):
        params = sample.generation.draw_params
        repetition, presence, frequency = (
            params.repetition_penalty or 1,
            params.presence_penalty or 0,
            params.frequency_penalty or 0,
        )
        if repetition != 1 or presence or frequency:
            seen, index = np.unique(sample.history, return_inverse=True)
            counts = np.bincount(index[sample.generation.num_prompt_tokens :], minlength=len(seen))
            places.append(row * x.shape[1] + seen.astype(np.int64))
            amounts.append([np.full(len(seen), repetition), counts * frequency + (counts > 0) * presence])
    if places:
        where, flat = _upload(np.concatenate(places), x, np.int64), x.view(-1)
        factor, minus = _upload(np.concatenate(amounts, axis=1), x)
        values = flat[where]
        flat.index_copy_(0, where, torch.where(values > 0, values / factor, values * factor) - minus)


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
