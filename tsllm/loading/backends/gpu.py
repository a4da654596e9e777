"""Loads a described model on a GPU, or on one for each rank."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import SettingsError, TsllmError, UnsuitedError
from tsllm.loading.additions import Additions
from tsllm.loading.backends.described import DescribedBackend
from tsllm.loading.components import Components
from tsllm.loading.kv_format import check_gpu_kv_dtype
from tsllm.loading.memory import gpu_budget, log_plan, model_length, plan_gpu_memory
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK
from tsllm.native.runtime import Runtime
from tsllm.platform.devices import Gpu
from tsllm.platform.host import usable_threads
from tsllm.runners.base import CacheSizes, Footprint
from tsllm.runners.gpu.adapters import GpuAdapters
from tsllm.runners.gpu.check import KernelCheck
from tsllm.runners.gpu.checks.graphs import GraphCheck
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.inputs import Bounds
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import WHOLE, Parts, Shard
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.runners.process_group import Ranks, neediest
from tsllm.runners.ranks import lead_or_follow
from tsllm.sampling.gpu_sampler import BYTES_PER_LOGIT, GpuSampler
from tsllm.sampling.gpu_sampler_check import confirm_sampler
from tsllm.sampling.token_counts import BYTES_PER_COUNT
from tsllm.sampling.torch_sampler import ROWS_AT_ONCE
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer


class GpuBackend(DescribedBackend):
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, weights: DescribedWeights, gpu: Gpu, dtype: str
    ) -> None:
        super().__init__(checkpoint, settings, weights)
        self._gpu, self._dtype = gpu, dtype

    def load(self, tokenizer: Tokenizer | None, additions: Additions) -> Components:
        """Raises UnsuitedError if the kernels do not work on this GPU."""
        weights, settings, gpu, dtype = self.weights, self.settings, self._gpu, self._dtype
        if settings.speculation == "draft":
            raise SettingsError("A draft model runs only on a CPU. On a GPU, set speculation to ngram or none.")
        size, description = settings.tensor_parallel_size, weights.description
        limits, length = self.step_limits(None), model_length(settings, weights.max_positions)
        added = additions.added_to(Footprint(0, 0, (), KV_BLOCK, weights.max_positions), weights, settings)
        budget = gpu_budget(gpu, settings, _least_bytes(weights, dtype) // size + added.weight_bytes)
        check_gpu_kv_dtype(settings, dtype)
        ranks = Ranks(size, gpu.index) if size > 1 else None
        # Only quantizing needs the native library.
        must_quantize = any(slot.weight.quantization and not slot.weight.scales for slot in weights.slots)
        runtime = Runtime(threads=settings.num_threads) if must_quantize else None

        with _on_all(ranks):
            device = GpuDevice.open(gpu.index, dtype, gpu.fp8)
            device.limit_memory(settings.gpu_memory_utilization)
            parts = Parts(device, weights, runtime, additions.changes, Shard(ranks.rank, size) if ranks else WHOLE)
            model = GpuModel(parts, takes_images=additions.vision is not None)
            if ranks and not model.is_divided:
                raise SettingsError(
                    f"None of this model's blocks can be divided among tensor_parallel_size={size} ranks."
                )
            tokens = limits.tokens + limits.overshoot
            logits = min(tokens, limits.logits + limits.overshoot)  # prompt_logprobs scores all of an image in one step
            bounds = Bounds.for_serving(tokens, limits.sequences, logits, length)
            runner = GpuRunner(model, bounds, CacheSizes())
            graph_check = GraphCheck(runner, length)
            runner.resize_caches(graph_check.sizes)
            peak = device.peak_bytes(graph_check.run_plainly)
            if not graph_check.is_finite:
                narrow = ", or float16 is too narrow for this model (set dtype)" * (dtype == "float16")
                raise UnsuitedError(f"its results are not finite: the weights may hold NaN or infinity{narrow}")
            KernelCheck(model, length, bounds.tokens).confirm()
            if model.has_head:
                confirm_sampler(model.logits(device.zeros(1, description.hidden), None))

        needs = _footprint(runner, added, peak, graph_check.sizes)
        plan = plan_gpu_memory(
            neediest(needs, ranks) if ranks else needs, settings, ranks.least(budget) if ranks else budget
        )
        log_plan(plan, settings)
        sampler = GpuSampler()
        with _on_all(ranks):
            runner.resize_caches(plan.caches | graph_check.sizes)
            if model.has_head:
                sampler.counts.reserve(bounds.sequences, runner.vocab_size, device.device)
        if not settings.enforce_eager:
            graph_check.record_or_fall_back(_on_all(ranks))
        if additions.vision:
            additions.vision.tower.load(str(device.device), dtype, settings.num_threads or usable_threads())

        graphs = f"{len(runner.graphs)} graphs" if runner.graphs else "no graphs"
        formats = weights.quantization or dtype
        detail = f"Triton kernels, {graphs}, {gpu.name} in {dtype}, {formats} weights"
        own, follow = lead_or_follow(runner, description.paged_groups, ranks)
        components = Components("native", detail, own, sampler, plan, limits, follow, queues_steps=True)
        return replace(components, adapters=GpuAdapters(runner), ranks=ranks)


def _least_bytes(weights: DescribedWeights, dtype: str) -> int:
    each = getattr(torch, dtype).itemsize
    return sum(
        sum(kind.nbytes for kind in slot.weight.types.values())
        if slot.weight.quantization
        else math.prod(slot.shape) * each
        for slot in weights.slots
    )


@contextlib.contextmanager
def _on_all(ranks: Ranks | None) -> Iterator[None]:
    """Whatever Triton or the GPU raises becomes an UnsuitedError, and one rank's mismatch is every rank's."""
    fault = None
    try:
        yield
    except torch.OutOfMemoryError:
        raise SettingsError(
            "The weights and the largest step do not fit this worker's share of the GPU. "
            "Raise gpu_memory_utilization, lower max_num_batched_tokens, or quantize the model."
        ) from None
    except UnsuitedError as error:
        fault = error
    except TsllmError:
        raise
    except Exception as error:
        if ranks:  # the others may be waiting for this one's sums
            raise
        lines = str(error).strip().splitlines() or [""]
        raise UnsuitedError(f"its kernels fail with {type(error).__name__}: {lines[0][:300]}") from error
    if ranks and ranks.most(fault is not None):
        fault = fault or UnsuitedError("the check at load failed on another rank")
    if fault:
        raise fault


def _footprint(runner: GpuRunner, added: Footprint, peak: int, checked: CacheSizes) -> Footprint:
    """The graphs keep `peak` for themselves. Beside it are two steps' logits, and the sampler's copies and counts."""
    model, bounds = runner.model, runner.packer.bounds
    each = min(ROWS_AT_ONCE, bounds.logits) * BYTES_PER_LOGIT + 4 * bounds.logits + BYTES_PER_COUNT * bounds.sequences
    logits = runner.vocab_size * each * model.has_head
    size = replace(
        added,
        weight_bytes=added.weight_bytes + model.parts.nbytes,
        groups=model.description.cache_specs(model.block_bytes, KV_BLOCK, bounds.tokens),
    )
    return replace(
        size, working_bytes=added.working_bytes + peak + logits + runner.buffer_bytes + size.bytes_of(checked)
    )
