"""Loads a model for the packed or the sequential runner, on any device and any number of ranks."""

import logging
import os
from dataclasses import replace

import torch

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.errors import ModelError, SettingsError, UnsuitedError, shown
from tsllm.loading.additions import Additions
from tsllm.loading.backends.base import Backend
from tsllm.loading.components import Components, StepLimits
from tsllm.loading.kv_format import check_gpu_kv_dtype, cpu_kv_format
from tsllm.loading.ledger import unreserved_memory
from tsllm.loading.memory import MemoryPlan, gpu_budget, log_plan, model_length, plan_gpu_memory, plan_memory
from tsllm.loading.reservation import Reservation
from tsllm.loading.selection import why_not_native
from tsllm.models.multimodal import VisionConfig
from tsllm.native.abi import KV_BLOCK, NativeError, kv_block_bytes, library
from tsllm.native.runtime import Runtime
from tsllm.platform.devices import Gpu
from tsllm.platform.host import usable_cores, usable_threads
from tsllm.runners.base import Footprint, Runner
from tsllm.runners.cpu.footprint import attention_bytes, sampler_bytes
from tsllm.runners.hf.choice import Candidate, choose, own_slots
from tsllm.runners.hf.load_check import LoadCheck
from tsllm.runners.hf.modeling.decoder import Decoder, Placement, failure_as_unsuited
from tsllm.runners.hf.modeling.hooks import AdapterHooks, take_given_embeddings
from tsllm.runners.hf.modeling.parameters import HfWeights
from tsllm.runners.hf.pooling import PoolingRunner
from tsllm.runners.process_group import Ranks, neediest
from tsllm.runners.ranks import lead_or_follow
from tsllm.sampling.base import Sampler
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.sampling.token_counts import BYTES_PER_COUNT
from tsllm.sampling.torch_sampler import BYTES_PER_LOGIT, ROWS_AT_ONCE, TorchSampler
from tsllm.scheduling.cache_specs import FULL, CacheSpec
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)

_MOST_TAKING_TURNS = 16  # more sequences would hold more state and give no more tokens


class HfBackend(Backend):
    """transformers' own modules, for a model that has no description."""

    weights: HfWeights

    def __init__(self, checkpoint: Checkpoint, settings: Settings, weights: HfWeights, gpu: Gpu | None) -> None:
        super().__init__(checkpoint, settings)
        self.weights, self._gpu = weights, gpu
        self._slots = own_slots(weights, settings, int(os.environ.get("RANK", 0)))

    def load(self, tokenizer: Tokenizer | None, additions: Additions) -> Components:
        return self._load_decoder(additions) if self.weights.task == "generate" else self._load_pooling()

    def open_draft(self, tokenizer: Tokenizer | None) -> None:
        if self.settings.speculation == "draft":
            reason = why_not_native(self.checkpoint, self.settings)
            raise SettingsError(f"A draft model needs the native runner, but {reason}.")

    def cpu_footprint(self, threads: int) -> Footprint:
        """Every layer counts as full attention."""
        weights, kv_format = self.weights, self._cpu_kv_format()
        block_bytes = kv_block_bytes(*weights.architecture.kv_shape, kv_format) if weights.task == "generate" else 1
        return self._footprint(weights.nbytes, self._working_bytes(self.step_limits(threads), threads), block_bytes)

    @property
    def hidden_size(self) -> int:
        return int(self.weights.architecture.text_config.hidden_size)

    def longest_run(self, length: int) -> int:
        return 0 if self.weights.task == "generate" else length

    def with_score_head(self, config: PoolingConfig) -> PoolingConfig:
        """transformers' own head gives the score."""
        return replace(config, modes=("lasttoken",))

    def check_loras(self) -> None:
        if self.weights.task != "generate":
            raise SettingsError("--lora works on an embedder or a reranker only with the native runner.")

    def check_vision(self, config: VisionConfig) -> None:
        if not config.is_plain:
            model_type = shown(str(self.checkpoint.config.get("model_type")))
            raise UnsuitedError(f"the images of {model_type} models need the native runner")

    def _cpu_kv_format(self) -> str:
        return cpu_kv_format(self.settings, self.weights, has_integers=False)

    def _footprint(self, weight_bytes: int, working_bytes: int, block_bytes: int = 1) -> Footprint:
        groups = (CacheSpec(FULL, block_bytes),)
        return Footprint(weight_bytes, working_bytes, groups, KV_BLOCK, self.weights.max_positions)

    def _working_bytes(self, limits: StepLimits, threads: int) -> int:
        """A step on transformers' modules, with the native attention and sampler."""
        weights, step = self.weights, limits.on_threads(threads)
        if weights.task != "generate":
            return weights.working_bytes(step.tokens, 0)
        attention = attention_bytes(1, weights.architecture.kv_shape[2], threads)
        return weights.working_bytes(limits.tokens, limits.logits) + attention + sampler_bytes(weights.vocab_size, step)

    def _load_decoder(self, additions: Additions) -> Components:
        weights, settings, gpu, slots = self.weights, self.settings, self._gpu, self._slots
        architecture, size = weights.architecture, settings.tensor_parallel_size
        if gpu:
            check_gpu_kv_dtype(settings, str(architecture.dtype).removeprefix("torch."))
        ranks = Ranks(size, gpu.index if gpu else None) if size > 1 else None
        kv_format = "float32" if gpu else self._cpu_kv_format()  # of the native kernels
        placement = _placement(weights, settings, gpu, kv_format)
        limits = self.step_limits(None if gpu else placement.threads)
        length = model_length(settings, architecture.max_positions)

        # The cache's shape shows only when the model runs, but weights that do not fit are refused now.
        needs = self._footprint(sum(map(placement.bytes_for, slots)), 0)
        needs = additions.added_to(needs, weights, settings)
        added_working = needs.working_bytes
        if gpu:
            available = gpu_budget(gpu, settings, needs.weight_bytes)
            torch.cuda.set_per_process_memory_fraction(settings.gpu_memory_utilization, gpu.index)
        else:
            available = ranks.least(unreserved_memory() // size) if ranks else unreserved_memory()
            needs = replace(needs, working_bytes=added_working + self._working_bytes(limits, placement.threads))
            plan_memory(needs, replace(settings, kv_cache_memory_bytes=None), available)
        reservation = None if gpu else Reservation(needs)

        decoder = Decoder(architecture, slots, placement)
        check = _load_check(decoder, length, kv_format)
        candidate = choose(decoder, check, replace(settings, runner="packed") if ranks else settings, kv_format, length)
        if candidate.name == "sequential":
            limits = replace(limits, sequences=min(limits.sequences, _MOST_TAKING_TURNS))
        elif architecture.rope_switch:
            needs = replace(needs, max_positions=architecture.rope_switch)
            length = min(length, architecture.rope_switch)
        working = added_working + _peak_bytes(decoder, candidate, limits, length) if gpu else needs.working_bytes
        working += limits.sequences * candidate.sequence_bytes
        needs = replace(needs.with_block_bytes(candidate.block_bytes), working_bytes=working)
        needs = neediest(needs, ranks) if ranks else needs
        plan = (plan_gpu_memory if gpu else plan_memory)(
            needs, settings, ranks.least(available) if ranks else available
        )
        if reservation:
            plan = reservation.cover(plan, settings, 0 if ranks and ranks.rank else size)
        log_plan(plan, settings)

        adapters = AdapterHooks(decoder, additions.changes, ranks.rank if ranks else 0)
        if additions.vision:
            take_given_embeddings(decoder)
            additions.vision.tower.load(
                str(placement.device), str(placement.dtype).removeprefix("torch."), placement.threads
            )
        runner = candidate.make(plan.num_blocks)
        detail = candidate.detail
        # A rank whose capture failed would leave the others waiting, so graphs are for one rank only.
        if candidate.replayable and not settings.enforce_eager and not ranks:
            detail += ", CUDA graphs" * _record_graphs(runner, plan)
        sampler: Sampler = (
            NativeSampler(placement.runtime) if placement.runtime and placement.is_native else TorchSampler()
        )
        if gpu and isinstance(sampler, TorchSampler) and not (ranks and ranks.rank):
            sampler.counts.reserve(limits.sequences, runner.vocab_size, decoder.device)
        where = (
            f"{gpu.name} in {str(placement.dtype).removeprefix('torch.')}" if gpu else f"{placement.threads} threads"
        )
        detail = f"{architecture.name}, {detail}, {where}, {weights.layer_format} weights"
        runner, follow = lead_or_follow(runner, [FULL], ranks)
        components = Components(candidate.name, detail, runner, sampler, plan, limits, follow)
        return replace(components, adapters=adapters, limit_threads=decoder.limit_threads, ranks=ranks)

    def _load_pooling(self) -> Components:
        """An embedder or a reranker. It keeps no cache, so its blocks only count tokens."""
        weights, settings, gpu = self.weights, self.settings, self._gpu
        placement = _placement(weights, settings, gpu, "float32")
        limits = self.step_limits(None if gpu else placement.threads)
        working = self._working_bytes(limits, placement.threads)
        needs = self._footprint(sum(map(placement.bytes_for, weights.slots)), working)
        if gpu:
            plan = plan_gpu_memory(needs, settings, gpu_budget(gpu, settings, needs.weight_bytes))
        else:
            reservation = Reservation(needs)
            plan = reservation.cover(plan_memory(needs, settings, reservation.available_bytes), settings)
        runner = PoolingRunner(decoder := Decoder(weights.architecture, weights.slots, placement))
        where = gpu.name if gpu else f"{placement.threads} threads"
        detail = f"{weights.architecture.name} in padded batches, {where}, {weights.layer_format} weights"
        return Components("padded", detail, runner, TorchSampler(), plan, limits, limit_threads=decoder.limit_threads)


def _record_graphs(runner: Runner, plan: MemoryPlan) -> bool:
    """False if its steps cannot be recorded, or replay wrongly."""
    from tsllm.runners.gpu.checks.graphs import GraphCheck  # these need Triton
    from tsllm.runners.gpu.graphs import GraphRunner

    assert isinstance(runner, GraphRunner)
    check = GraphCheck(runner, plan.max_model_len)
    runner.resize_caches(plan.caches | check.sizes)
    check.record_or_fall_back(failure_as_unsuited())
    return bool(runner.graphs)


def _placement(weights: HfWeights, settings: Settings, gpu: Gpu | None, kv_format: str) -> Placement:
    size = settings.tensor_parallel_size
    # TorchServe gives each rank an OMP_NUM_THREADS of 1, which is nobody's choice.
    threads = settings.num_threads or (max(1, usable_cores() // size) if size > 1 else usable_threads())
    runtime = None
    try:
        library()
    except NativeError as error:
        if weights.quantization and not weights.stored_quantization:
            raise
        if not gpu:
            fall_back(logger, f"Falling back to plain torch, which is slow. {error}")
    else:
        runtime = Runtime.checked(settings.instruction_set, threads, weights.formats, kv_format)
    device = torch.device("cuda", gpu.index) if gpu else torch.device("cpu")
    return Placement(device, weights.architecture.dtype, threads, runtime)


def _load_check(decoder: Decoder, length: int, kv_format: str) -> LoadCheck:
    try:
        check = LoadCheck(decoder, length, kv_format)
    except Exception as error:  # the model's own code, on its own terms
        raise ModelError(f"{decoder.architecture.name} fails on plain text: {type(error).__name__}: {error}") from error
    if not check.is_finite:
        narrow = ", or float16 is too narrow for this model (set dtype)" * (decoder.placement.dtype == torch.float16)
        raise ModelError(f"The model's logits are not finite: the weights hold NaN or infinity{narrow}.")
    return check


def _peak_bytes(decoder: Decoder, candidate: Candidate, limits: StepLimits, length: int) -> int:
    """Measured on the largest step that the scheduler can make."""
    spans, blocks, logits = [], 0, limits.logits
    for start in range(0, limits.tokens, length):
        sequence = Sequence([decoder.vocab_size // 4] * min(length, limits.tokens - start))
        sequence.use_blocks(range(blocks, blocks := blocks + -(-len(sequence.tokens) // KV_BLOCK)))
        spans.append(Span(sequence, 0, sequence.tokens, min(logits, len(sequence.tokens))))
        logits -= spans[-1].num_logits
    runner = candidate.make(blocks)
    torch.cuda.reset_peak_memory_stats(decoder.device)
    before = torch.cuda.memory_allocated(decoder.device)
    try:
        runner.run(spans)
    except torch.OutOfMemoryError:
        raise SettingsError(
            f"A step of {limits.tokens} tokens does not fit beside the weights. "
            "Lower max_num_batched_tokens, or raise gpu_memory_utilization."
        ) from None
    peak = torch.cuda.max_memory_allocated(decoder.device) - before
    del runner
    torch.cuda.empty_cache()
    sampling = ROWS_AT_ONCE * BYTES_PER_LOGIT + 4 * limits.logits + BYTES_PER_COUNT * limits.sequences
    return int(peak + decoder.vocab_size * sampling)
