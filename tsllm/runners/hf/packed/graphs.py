"""Decoding steps as CUDA graphs, which spare the Python and the launch of every operation.

A graph has fixed sizes and addresses. So a step is padded to the next bucket's number of rows and written
into one buffer that never moves.
"""

import bisect
from array import array
from collections.abc import Callable

import torch

from tsllm.errors import UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import RunnerOutput
from tsllm.runners.bounds import replay_error
from tsllm.runners.details import given_embeddings
from tsllm.runners.hf.packed.batch import Batch, decoding_buffer_size
from tsllm.runners.hf.packed.runner import PackedRunner
from tsllm.scheduling.sequence import Sequence, Span

MAX_ROWS = 512  # larger steps keep the GPU busy without a graph

Work = Callable[[], object]
Recorder = Callable[[Work], Work]  # gives what repeats the work, on what its tensors hold by then


def buckets_for(max_rows: int) -> list[int]:
    most = min(max_rows, MAX_ROWS)
    return [rows for rows in (1, 2, 4, *range(8, 64, 8), *range(64, MAX_ROWS, 32)) if rows < most] + [most]


class CudaRecorder:
    """Its graphs share their memory, so the largest should come first."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        work()  # compiles kernels and fills caches, which a capture may not
        # A capture that fails can leave CUDA unusable, so its usual cause is looked for first.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        replay: Work = graph.replay
        return replay


class GraphRunner:
    """Padding goes to `spare_block`, which the scheduler must not hand out."""

    def __init__(
        self, runner: PackedRunner, record: Recorder, *, max_rows: int, blocks_each: int, spare_block: int
    ) -> None:
        self.vocab_size, self._runner = runner.vocab_size, runner
        self._buckets, decoder = buckets_for(max_rows), runner.decoder
        spare = Sequence([0])
        spare.blocks.append(spare_block)
        self._padding = Span(spare, 0, array("i", [0]), 1)
        with decoder.running():
            most = self._buckets[-1]
            self._buffer = torch.zeros(
                decoding_buffer_size(most, blocks_each), dtype=torch.int64, device=decoder.device
            )
            # Of the type that the model gives, which may be wider than its own.
            self._logits = runner.forward(self._write([], most)).clone()
            self._replays = {rows: record(self._work(self._write([], rows))) for rows in reversed(self._buckets)}

    def run(self, spans: list[Span]) -> RunnerOutput:
        has_hooks = any(span.sequence.adapter for span in spans) or given_embeddings(spans)  # which a replay skips
        if len(spans) > self._buckets[-1] or has_hooks or any(len(s.tokens) != 1 or not s.num_logits for s in spans):
            return self._runner.run(spans)
        rows = self._buckets[bisect.bisect_left(self._buckets, len(spans))]
        with self._runner.decoder.running():
            self._write(spans, rows)
            self._replays[rows]()
        return RunnerOutput(self._logits[: len(spans)])

    def confirm(self, max_length: int) -> None:
        """Raise UnsuitedError unless every row of every graph is what the same forward gives without one.

        The sequences share their first block and have one of their own, so the blocks before the spare one are used.
        """
        decoder, spare = self._runner.decoder, self._padding.sequence.blocks[0]
        history = KV_BLOCK * (max_length >= 2 * KV_BLOCK)

        def spans_of(count: int, position: int, length: int = 1) -> list[Span]:
            spans = []
            for row in range(min(count, spare - 1)):
                sequence = Sequence((7 + 13 * row + position + at) % self.vocab_size for at in range(length))
                sequence.use_blocks([0] * bool(history) + [1 + row])
                spans.append(Span(sequence, position, sequence.tokens, 1))
            return spans

        self._runner.run(spans_of(1, 0, max(1, history)))
        for number, rows in enumerate(reversed(self._buckets)):
            spans = spans_of(rows, history + number % min(KV_BLOCK, max_length))
            with decoder.running():
                batch = self._write(spans, rows)
                self._replays[rows]()  # first, so that it cannot find its keys in the cache already
                got, expected = (each[: len(spans)] for each in (self._logits, self._runner.forward(batch)))
                if error := replay_error(got, expected, decoder.placement.dtype):
                    raise UnsuitedError(f"the graph for {rows} tokens differs from its own forward by {error:.1%}")

    def _write(self, spans: list[Span], rows: int) -> Batch:
        return Batch.of(spans + [self._padding] * (rows - len(spans)), self._buffer.device, self._buffer)

    def _work(self, batch: Batch) -> Work:
        runner, logits = self._runner, self._logits
        return lambda: logits[: len(batch.tokens)].copy_(runner.forward(batch))
