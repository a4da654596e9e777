"""From a checkpoint and settings to an engine that has generated its first token."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.weights import Weights
from tsllm.devices import find_gpu
from tsllm.engine.defaults import Defaults
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.errors import ModelError
from tsllm.host import available_memory
from tsllm.loading.components import Components, StepLimits, kv_format_for
from tsllm.loading.memory import MemoryPlan, log_plan, plan_memory
from tsllm.loading.selection import open_parameters, why_not_native
from tsllm.native.runtime import Runtime
from tsllm.runners.cpu.runner import CpuRunner, footprint
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.sampling.params import SamplingParams
from tsllm.scheduling.blocks import BlockPool
from tsllm.scheduling.scheduler import Scheduler
from tsllm.settings import Settings
from tsllm.text.chat_template import ChatTemplate
from tsllm.text.tokenizer import Tokenizer, has_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    input_processor: InputProcessor
    chat_template: ChatTemplate | None  # None without a tokenizer
    plan: MemoryPlan
    runner_name: str
    follow: Callable[[], NoReturn] | None  # on a rank other than 0, which must call this and leave the engine alone

    @property
    def intake(self) -> InputProcessor:
        """The earlier name of input_processor."""
        return self.input_processor


def load_model(checkpoint: Checkpoint, settings: Settings, assigned_gpu: int | None = 0) -> LoadedModel:
    """Everything that can be refused is refused before the weights are read."""
    started = time.perf_counter()
    gpu = find_gpu(
        "cpu" if settings.runner == "native" and settings.device == "auto" else settings.device, assigned_gpu
    )
    if not gpu and settings.dtype not in ("auto", "float32"):
        logger.warning("dtype is %s, which is for GPUs: the CPU computes in float32", settings.dtype)
    if reason := why_not_native(checkpoint, settings, on_gpu=gpu is not None):
        from tsllm.loading.hf import load_hf

        logger.info("Not the native runner: %s", reason)
        stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        parameters = open_parameters(checkpoint, settings, gpu.dtype(settings.dtype, stored) if gpu else "float32")
        vocab_size = parameters.vocab_size
    else:
        weights = Weights(checkpoint, settings.quantization)
        vocab_size = weights.vocab_size
    tokenizer = Tokenizer(checkpoint.folder) if has_tokenizer(checkpoint.folder) else None
    template = ChatTemplate(checkpoint.folder, tokenizer, settings.chat_template) if tokenizer else None
    defaults = Defaults.read(checkpoint, tokenizer, settings.override_generation_config, vocab_size)

    parts = load_hf(parameters, settings, gpu) if reason else _native_parts(weights, settings)
    engine = _engine(parts, settings)
    input_processor = InputProcessor(tokenizer, defaults, vocab_size, parts.plan.max_model_len)
    if not parts.follow:
        warm_up = input_processor.prepare([0], SamplingParams(max_tokens=1, temperature=0))
        engine.add(warm_up)
        engine.step()
        if warm_up.error:
            raise ModelError("The warm-up token's logits are not finite: the weights hold NaN or infinity.")
    logger.info(
        "%s runner ready in %.1f s: %s, up to %d tokens a step",
        *(parts.name.capitalize(), time.perf_counter() - started, parts.detail, parts.limits.tokens),
    )
    return LoadedModel(engine, input_processor, template, parts.plan, parts.name, parts.follow)


def _native_parts(weights: Weights, settings: Settings) -> Components:
    kv_format = kv_format_for(settings, weights.quantization)
    formats = {weights.layer_format, weights.embedding_format}
    runtime = Runtime.checked(settings.instruction_set, settings.num_threads, formats, kv_format)
    limits = StepLimits.of(settings, runtime.threads)
    plan = plan_memory(footprint(weights, kv_format, limits.tokens, limits.logits), settings, available_memory())
    log_plan(plan, settings)
    sizes = {"num_blocks": plan.num_blocks, "max_tokens": limits.tokens, "max_logits": limits.logits}
    runner = CpuRunner(weights, runtime, kv_format=kv_format, **sizes)
    detail = f"{runtime.instruction_set} kernels, {runtime.threads} threads, {weights.layer_format} weights"
    return Components("native", f"{detail}, {kv_format} KV cache", runner, NativeSampler(runtime), plan, limits)


def _engine(parts: Components, settings: Settings) -> Engine:
    plan, limits, paged = parts.plan, parts.limits, parts.name != "sequential"
    if settings.speculation and not paged:
        logger.warning("Falling back to no speculation: a model's own cache cannot take back a wrong guess.")
    caching = settings.enable_prefix_caching and paged
    scheduler = Scheduler(
        BlockPool(plan.num_blocks, plan.footprint.block_size, caching=caching, max_idle=plan.max_idle_blocks),
        max_sequences=limits.sequences,
        max_tokens=limits.tokens,
        max_logits=limits.logits,
        max_tokens_beside_streams=limits.tokens_beside_streams,
    )
    drafts = settings.num_speculative_tokens if settings.speculation and paged else 0
    return Engine(parts.runner, scheduler, parts.sampler, drafts)
