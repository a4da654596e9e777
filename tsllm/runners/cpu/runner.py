"""Runs a described model on the CPU, with one call into C++ for each step."""

from collections.abc import Sequence

import numpy as np

from tsllm.checkpoints.lora import Changes
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import PANEL, round_up
from tsllm.native.runtime import Runtime
from tsllm.runners.adapters import add_all
from tsllm.runners.base import CacheSizes, RunnerOutput
from tsllm.runners.cpu.execution_plan import ExecutionPlan
from tsllm.runners.cpu.prediction_head import CpuPredictionHead
from tsllm.runners.cpu.step import NativeStep
from tsllm.scheduling.cache_specs import STATE
from tsllm.scheduling.sequence import Span


class CpuRunner:
    """The native runner. Making one reads the weights."""

    def __init__(
        self,
        weights: DescribedWeights,
        runtime: Runtime,
        *,
        kv_format: str,
        caches: CacheSizes,
        max_tokens: int,
        max_logits: int,
        adapters: Sequence[Changes] = (),
        assistant: DescribedWeights | None = None,
    ) -> None:
        """`assistant` is a prediction head for a model whose weights have none."""
        self.vocab_size = weights.vocab_size
        self.runtime, self.kv_format = runtime, kv_format
        head_weights = weights if weights.description.prediction_head else assistant
        self._plan = ExecutionPlan(weights, runtime, kv_format, caches, max_tokens, keeps_hidden=bool(head_weights))
        self.prediction_head = CpuPredictionHead(self._plan, head_weights, max_tokens) if head_weights else None
        self.adapters = self._plan.adapters
        add_all(self.adapters, adapters)
        self._hidden, self._outputs = weights.description.hidden, weights.description.outputs
        self._groups, self._has_head = weights.description.paged_groups, weights.description.head is not None
        self._logits = np.empty((max_logits, round_up(self._outputs, PANEL)), np.float32)
        self._logits_address = self._logits.ctypes.data

    def run(self, spans: list[Span]) -> RunnerOutput:
        step, logits = NativeStep(spans, self._groups, self._logits_address, len(self._logits)), self._logits
        if step.num_logits > len(logits):  # prompt logprobs over an image, whose tokens must share one step
            logits = np.empty((step.num_logits, logits.shape[1]), np.float32)
            step = NativeStep(spans, self._groups, logits.ctypes.data, len(logits))
        step.add_details(spans, self._hidden)
        self._plan.model.forward(step.fields)
        rows = logits[: step.num_logits, : self._outputs]
        if head := self.prediction_head:
            count = step.fields.num_tokens if head.has_cache else step.num_logits
            return RunnerOutput(rows, self._plan.read_hidden(count))
        return RunnerOutput(logits=rows) if self._has_head else RunnerOutput(hidden_states=rows)

    def cache_memory(self) -> dict[str, list[np.ndarray]]:
        """By cache group, the arrays that each have a row of opaque bytes for every block."""
        memory = {STATE: self._plan.model.states()}
        for group, cache in self._plan.caches:
            memory.setdefault(group, []).append(cache.blocks())
        return memory
