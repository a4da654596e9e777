"""Loads a model for the packed or the sequential runner, on any device and any number of ranks."""

import functools
import logging
import os
from array import array
from dataclasses import replace

import torch

from tsllm.errors import ModelError, SettingsError, UnsuitedError
from tsllm.loading.additions import Additions
from tsllm.loading.components import Components, StepLimits, check_gpu_kv_dtype, kv_format_for
from tsllm.loading.estimate import hf_working_bytes
from tsllm.loading.ledger import unreserved_memory
from tsllm.loading.memory import MemoryPlan, gpu_budget, log_plan, model_length, plan_gpu_memory, plan_memory
from tsllm.loading.reservation import Reservation
from tsllm.native.abi import KV_BLOCK, NativeError, library
from tsllm.native.runtime import Runtime
from tsllm.platform.devices import Gpu
from tsllm.platform.host import usable_cores, usable_threads
from tsllm.runners.base import Footprint, Runner
from tsllm.runners.hf.choice import Candidate, choose, own_slots
from tsllm.runners.hf.load_check import NUM_BLOCKS, LoadCheck
from tsllm.runners.hf.modeling.decoder import Decoder, Placement
from tsllm.runners.hf.modeling.hooks import AdapterHooks, take_given_embeddings
from tsllm.runners.hf.modeling.parameters import HfWeights
from tsllm.runners.hf.packed.graphs import CudaRecorder, GraphRunner, Recorder
from tsllm.runners.hf.packed.runner import PackedRunner
from tsllm.runners.hf.pooling import PoolingRunner
from tsllm.runners.hf.ranks import Leader, follow
from tsllm.runners.process_group import Ranks, neediest
from tsllm.sampling.base import Sampler
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.sampling.torch_sampler import BYTES_PER_LOGIT, ROWS_AT_ONCE, TorchSampler
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.settings import Settings
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)

_MOST_TAKING_TURNS = 16  # more sequences would hold more state and give no more tokens


def load_hf(weights: HfWeights, settings: Settings, gpu: Gpu | None, additions: Additions) -> Components:
    architecture, size = weights.architecture, settings.tensor_parallel_size
    slots = own_slots(weights, settings, int(os.environ.get("RANK", 0)))
    if gpu:
        check_gpu_kv_dtype(settings, str(architecture.dtype).removeprefix("torch."))
    ranks = Ranks(size, gpu.index if gpu else None) if size > 1 else None
    kv_format = "float32" if gpu else kv_format_for(settings, weights)  # of the native kernels
    placement = _placement(weights, settings, gpu, kv_format)
    limits = StepLimits.of(settings, None if gpu else placement.threads)
    length = model_length(settings, architecture.max_positions)

    # The cache's shape shows only when the model runs, but weights that do not fit are refused now.
    needs = Footprint(sum(map(placement.bytes_for, slots)), 0, 1, KV_BLOCK, architecture.max_positions)
    needs = additions.added_to(needs, weights, settings)
    added_working = needs.working_bytes
    if gpu:
        available = gpu_budget(gpu, settings, needs.weight_bytes)
        torch.cuda.set_per_process_memory_fraction(settings.gpu_memory_utilization, gpu.index)
    else:
        available = ranks.least(unreserved_memory() // size) if ranks else unreserved_memory()
        needs = replace(needs, working_bytes=added_working + hf_working_bytes(weights, limits, placement.threads))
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
    needs = replace(needs, block_bytes=candidate.block_bytes, working_bytes=working)
    needs = neediest(needs, ranks) if ranks else needs
    plan = (plan_gpu_memory if gpu else plan_memory)(needs, settings, ranks.least(available) if ranks else available)
    if reservation:
        plan = reservation.cover(plan, settings, 0 if ranks and ranks.rank else size)
    log_plan(plan, settings)

    if additions.loras:
        AdapterHooks(decoder, additions.changes)
    if additions.vision:
        take_given_embeddings(decoder)
        additions.vision.tower.load(
            str(placement.device), str(placement.dtype).removeprefix("torch."), placement.threads
        )
    runner = candidate.make(plan.num_blocks + NUM_BLOCKS)  # spares, for padding and for the graphs' check
    detail = candidate.detail
    # A rank whose capture failed would leave the others waiting, so graphs are for one rank only.
    if candidate.replayable and not settings.enforce_eager and not ranks:
        assert isinstance(runner, PackedRunner)
        runner = with_graphs(runner, CudaRecorder(), plan, limits)
        detail += ", CUDA graphs" * isinstance(runner, GraphRunner)
    sampler: Sampler = NativeSampler(placement.runtime) if placement.runtime and placement.is_native else TorchSampler()
    where = f"{gpu.name} in {str(placement.dtype).removeprefix('torch.')}" if gpu else f"{placement.threads} threads"
    detail = f"{architecture.name}, {detail}, {where}, {weights.layer_format} weights"
    if ranks and ranks.rank:
        return Components(
            candidate.name, detail, runner, sampler, plan, limits, functools.partial(follow, runner.run, ranks)
        )
    return Components(candidate.name, detail, Leader(runner, ranks) if ranks else runner, sampler, plan, limits)


def load_hf_pooling(weights: HfWeights, settings: Settings, gpu: Gpu | None) -> Components:
    """An embedder or a reranker. It keeps no cache, so its blocks only count tokens."""
    placement = _placement(weights, settings, gpu, "float32")
    limits = StepLimits.for_model(weights, settings, None if gpu else placement.threads)
    working = hf_working_bytes(weights, limits, placement.threads)
    needs = Footprint(sum(map(placement.bytes_for, weights.slots)), working, 1, KV_BLOCK, weights.max_positions)
    if gpu:
        plan = plan_gpu_memory(needs, settings, gpu_budget(gpu, settings, needs.weight_bytes))
    else:
        reservation = Reservation(needs)
        plan = reservation.cover(plan_memory(needs, settings, reservation.available_bytes), settings)
    runner = PoolingRunner(Decoder(weights.architecture, weights.slots, placement))
    where = gpu.name if gpu else f"{placement.threads} threads"
    detail = f"{weights.architecture.name} in padded batches, {where}, {weights.layer_format} weights"
    return Components("padded", detail, runner, TorchSampler(), plan, limits)


def with_graphs(runner: PackedRunner, record: Recorder, plan: MemoryPlan, limits: StepLimits) -> Runner:
    """The runner as it is, if its steps cannot be recorded or replay wrongly."""
    try:
        graphs = GraphRunner(
            runner,
            record,
            max_rows=limits.sequences,
            blocks_each=-(-plan.max_model_len // KV_BLOCK) + NUM_BLOCKS,
            spare_block=plan.num_blocks + NUM_BLOCKS - 1,
        )
        graphs.confirm(plan.max_model_len)
    except (RuntimeError, UnsuitedError) as error:
        fall_back(logger, "Falling back to steps without CUDA graphs: " + str(error).strip().partition("\n")[0])
        return runner
    return graphs


def _placement(weights: HfWeights, settings: Settings, gpu: Gpu | None, kv_format: str) -> Placement:
    size = settings.tensor_parallel_size
    # TorchServe gives each rank an OMP_NUM_THREADS of 1, which is nobody's candidate.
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
        sequence.blocks = array("i", range(blocks, blocks := blocks + -(-len(sequence.tokens) // KV_BLOCK)))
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
    return int(peak + decoder.vocab_size * (ROWS_AT_ONCE * BYTES_PER_LOGIT + 4 * limits.logits))
