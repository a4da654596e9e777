"""What a runner needs for each token of a step that is more than plain text."""

from typing import NamedTuple

import numpy as np

from tsllm.scheduling.sequence import Span

# tsllm_detail in csrc/tsllm.h, which says what each field is.
DETAIL = np.dtype([("embedding", "u8"), ("axes", "i4", 3), ("horizon", "i4"), ("segment", "i4")], align=True)


class Given(NamedTuple):
    """The embeddings of some consecutive rows of a step."""

    rows: slice
    embeddings: np.ndarray  # [rows, parts, hidden]


def is_plain(spans: list[Span]) -> bool:
    return not any(span.sequence.mm_embeddings or span.sequence.whole_runs for span in spans)


def given_embeddings(spans: list[Span]) -> list[Given]:
    given, row = [], 0
    for span in spans:
        for embedding in span.sequence.mm_embeddings:
            first, end = max(embedding.start, span.position), min(embedding.end, span.position + len(span.tokens))
            if first < end:
                rows = slice(row + first - span.position, row + end - span.position)
                given.append(Given(rows, embedding.embeddings[first - embedding.start : end - embedding.start]))
        row += len(span.tokens)
    return given


def token_details(spans: list[Span]) -> np.ndarray:
    """A DETAIL for each token, without the address of its embedding."""
    counts = [len(span.tokens) for span in spans]
    firsts = np.cumsum([0, *counts[:-1]])
    positions = np.arange(sum(counts)) + np.repeat([span.position for span in spans] - firsts, counts)
    details = np.zeros(len(positions), DETAIL)
    axes, horizons, segments = details["axes"], details["horizon"], details["segment"]
    axes[:], horizons[:] = positions[:, None], positions
    for span, first in zip(spans, firsts.tolist(), strict=True):
        sequence, rows = span.sequence, slice(first, first + len(span.tokens))
        for run in sequence.whole_runs:
            horizons[rows][max(0, run.start - span.position) : max(0, run.stop - span.position)] = run.stop - 1
        if sequence.second_text:
            segments[rows][max(0, sequence.second_text - span.position) :] = 1
        if sequence.mm_embeddings and sequence.mm_embeddings[0].columns:
            _follow_grids(span, axes[rows])
    return details


def _follow_grids(span: Span, axes: np.ndarray) -> None:
    """An image's tokens share a time and count rows and columns from it. The text goes on after its longer side."""
    saved = 0  # positions, by the images so far
    for embedding in span.sequence.mm_embeddings:
        first, end = max(0, embedding.start - span.position), max(0, embedding.end - span.position)
        if len(inside := axes[first:end]):
            rows, columns = np.divmod(
                span.position + first - embedding.start + np.arange(len(inside)), embedding.columns
            )
            inside[:] = embedding.start - saved + np.stack([0 * rows, rows, columns], 1)
        size = embedding.end - embedding.start
        own = size - max(embedding.columns, size // embedding.columns)
        axes[end:] -= own
        saved += own
