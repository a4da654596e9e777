"""Loads a described model for the native runner on a CPU, or for the reference runner."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tsllm.checkpoints.lora import Changes
from tsllm.errors import SettingsError
from tsllm.loading.additions import Additions
from tsllm.loading.backends.described import DescribedBackend
from tsllm.loading.components import Components, StepLimits
from tsllm.loading.draft import Assistant, Draft
from tsllm.loading.kv_format import described_kv_format
from tsllm.loading.memory import MemoryPlan, log_plan, plan_memory
from tsllm.loading.prediction_head import without_prediction_head
from tsllm.loading.reservation import Reservation
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.base import CacheSizes
from tsllm.runners.cpu.footprint import footprint
from tsllm.runners.cpu.runner import CpuRunner
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.scheduling.cache_specs import FULL
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class CpuBackend(DescribedBackend):
    @property
    def native_decoder(self) -> DescribedWeights | None:
        return None if self.settings.runner == "reference" else self.weights

    def load(self, tokenizer: Tokenizer | None, additions: Additions) -> Components:
        weights, settings, draft = self.weights, self.settings, self.open_draft(tokenizer)
        is_reference = settings.runner == "reference"
        kv_format = "float32" if is_reference else described_kv_format(settings, weights)
        formats = weights.formats | (draft.weights.formats if draft else set())
        runtime = Runtime.checked(settings.instruction_set, settings.num_threads, formats, kv_format)
        limits = self.step_limits(runtime.threads)
        plan = self._plan_with_head(additions, kv_format, runtime.threads)
        if not plan:
            weights = self.weights = without_prediction_head(weights)
            plan = self._plan(additions, draft, kv_format, runtime.threads)
        log_plan(plan, settings)

        assistant, head = (draft.weights if isinstance(draft, Assistant) else None), None
        if is_reference:
            from tsllm.runners.reference.runner import ReferenceRunner  # torch takes seconds to import

            runner: CpuRunner | ReferenceRunner
            runner, how = ReferenceRunner(weights, runtime, additions.changes), "plain torch"
        else:
            runner = _cpu_runner(weights, runtime, kv_format, plan.caches, limits, additions.changes, assistant)
            head = runner.prediction_head
            how = f"{runtime.instruction_set} kernels, {runtime.threads} threads"
        if additions.vision:
            additions.vision.tower.load_on_cpu(runtime.threads, may_round=weights.is_rounded and not is_reference)
        detail = f"{how}, {weights.layer_format} weights, {kv_format} KV cache"
        detail += ", a prediction head" if head else ", a draft model" if draft else ""
        name = "reference" if is_reference else "native"
        drafting = _load_draft(draft, settings, runtime, plan) if draft and not assistant else None
        components = Components(name, detail, runner, NativeSampler(runtime), plan, limits, draft=drafting)
        components = replace(components, prediction_head=head, is_batch_invariant=not is_reference)
        return replace(components, adapters=runner.adapters, limit_threads=runtime.limit_threads)

    def _plan(self, additions: Additions, draft: Draft | None, kv_format: str, threads: int) -> MemoryPlan:
        weights, settings = self.weights, self.settings
        size = footprint(weights, kv_format, self.step_limits(threads).on_threads(threads))
        if settings.runner == "reference":
            layouts = [matrix.layout for matrix in weights.description.parts(Matrix)]
            size = replace(size, weight_bytes=sum(4 * each.count * each.outputs * each.inputs for each in layouts))
        if draft:
            size = draft.added_to(size, settings, threads)
        size = additions.added_to(size, weights, settings)
        reservation = Reservation(size)
        return reservation.cover(plan_memory(size, settings, reservation.available_bytes), settings)

    def _plan_with_head(self, additions: Additions, kv_format: str, threads: int) -> MemoryPlan | None:
        """None without a prediction head, or without room for it. Nobody asked for it, so it must not stop a load."""
        if not self.weights.description.prediction_head:
            return None
        try:
            return self._plan(additions, None, kv_format, threads)
        except SettingsError as error:
            logger.info("The prediction head is left out. With it: %s", error)
            return None


def _load_draft(draft: Draft, settings: Settings, runtime: Runtime, target: MemoryPlan) -> Components:
    """It takes turns with the larger model on the same threads."""
    weights, limits = draft.weights, draft.limits(settings, runtime.threads)
    caches = draft.caches(settings, runtime.threads, target.caches[FULL])
    size, length = draft.footprint(settings, runtime.threads), min(target.max_model_len, weights.max_positions)
    plan = MemoryPlan(size, target.available_bytes, caches, CacheSizes({**caches, FULL: target.idle[FULL]}), length)
    runner = _cpu_runner(weights, runtime, described_kv_format(settings, weights), caches, limits)
    return Components("native", "", runner, NativeSampler(runtime), plan, limits)


def _cpu_runner(
    weights: DescribedWeights,
    runtime: Runtime,
    kv_format: str,
    caches: CacheSizes,
    limits: StepLimits,
    adapters: Sequence[Changes] = (),
    assistant: DescribedWeights | None = None,
) -> CpuRunner:
    return CpuRunner(
        weights,
        runtime,
        kv_format=kv_format,
        caches=caches,
        max_tokens=limits.tokens + limits.overshoot,
        max_logits=limits.logits,
        adapters=adapters,
        assistant=assistant,
    )
