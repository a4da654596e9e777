"""From a checkpoint and settings to an engine that has generated its first token."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tsllm.checkpoints.folder import Checkpoint
from tsllm.devices import find_gpu
from tsllm.engine.defaults import Defaults
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.errors import ModelError, shown
from tsllm.host import bind_to_node
from tsllm.loading.components import Components
from tsllm.loading.described import load_described
from tsllm.loading.draft import open_draft
from tsllm.loading.memory import MemoryPlan
from tsllm.loading.selection import open_hf_weights, why_not_native
from tsllm.models.weights import DescribedWeights
from tsllm.sampling.draft_model import Drafter
from tsllm.sampling.params import SamplingParams
from tsllm.scheduling.blocks import BlockPool
from tsllm.scheduling.groups import WindowGroup
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.states import StateGroup
from tsllm.settings import DESCRIBED_RUNNERS, Settings
from tsllm.text.auto_tokenizer import load_tokenizer
from tsllm.text.chat_format import ChatFormat
from tsllm.text.chat_template import ChatTemplate
from tsllm.text.tokenizer import has_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    input_processor: InputProcessor
    chat_format: ChatFormat | None  # None without a tokenizer
    plan: MemoryPlan
    runner_name: str
    follow: Callable[[], NoReturn] | None  # on a rank other than 0, which must call this and leave the engine alone

    @property
    def chat_template(self) -> ChatTemplate | None:
        return self.chat_format.template if self.chat_format else None

    @property
    def intake(self) -> InputProcessor:
        """The earlier name of input_processor."""
        return self.input_processor


def load_model(checkpoint: Checkpoint, settings: Settings, assigned_gpu: int | None = 0) -> LoadedModel:
    """Everything that can be refused is refused before the weights are read."""
    started = time.perf_counter()
    if settings.numa_node is not None:
        bind_to_node(settings.numa_node)
    needs_cpu = settings.runner in DESCRIBED_RUNNERS and settings.device == "auto"
    gpu = find_gpu("cpu" if needs_cpu else settings.device, assigned_gpu)
    reason = why_not_native(checkpoint, settings, on_gpu=gpu is not None)
    if not gpu and (settings.dtype == "float16" or (settings.dtype == "bfloat16" and reason)):
        logger.warning("dtype is %s, which this runner has only on a GPU: it computes in float32", settings.dtype)
    if reason:
        from tsllm.loading.hf import load_hf

        logger.info("Not the native runner: %s", reason)
        stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        hf_weights = open_hf_weights(checkpoint, settings, gpu.dtype(settings.dtype, stored) if gpu else "float32")
        vocab_size = hf_weights.vocab_size
    else:
        weights = DescribedWeights(checkpoint, settings.quantization, in_bfloat16=settings.dtype == "bfloat16")
        vocab_size = weights.vocab_size
        if unknown := weights.description.unknown_keys:
            logger.warning("runner is %s, which ignores these keys of config.json: %s", settings.runner, shown(unknown))
    tokenizer = None
    if has_tokenizer(checkpoint.folder):
        tokenizer = load_tokenizer(checkpoint, trust_remote_code=settings.trust_remote_code)
    chat_format = ChatFormat.load(checkpoint.folder, tokenizer, settings) if tokenizer else None
    defaults = Defaults.read(checkpoint, tokenizer, settings.override_generation_config, vocab_size)

    if reason:
        components = load_hf(hf_weights, settings, gpu)
    else:
        components = load_described(weights, settings, open_draft(checkpoint, weights, tokenizer, settings))
    engine = _engine(components, settings)
    input_processor = InputProcessor(tokenizer, defaults, vocab_size, components.plan.max_model_len)
    if not components.follow:
        warm_up = input_processor.prepare([0], SamplingParams(max_tokens=1, temperature=0))
        engine.add(warm_up)
        engine.step()
        if warm_up.error:
            raise ModelError("The warm-up token's logits are not finite: the weights hold NaN or infinity.")
    logger.info(
        "%s runner ready in %.1f s: %s, up to %d tokens a step",
        *(components.name.capitalize(), time.perf_counter() - started, components.detail, components.limits.tokens),
    )
    return LoadedModel(engine, input_processor, chat_format, components.plan, components.name, components.follow)


def _engine(components: Components, settings: Settings) -> Engine:
    runner, guesses, drafter = components.runner, settings.num_speculative_tokens if settings.speculation else 0, None
    if guesses and components.name == "sequential":
        logger.warning("Falling back to no speculation: a model's own cache cannot take back a wrong guess.")
        guesses = 0
    elif draft := components.draft:
        drafter = Drafter(
            draft.runner,
            _scheduler(draft, settings),
            draft.sampler,
            target_vocab_size=runner.vocab_size,
            max_length=draft.plan.max_model_len,
        )
    elif settings.speculation == "draft":
        logger.warning("Falling back to no speculation: a draft model needs the native runner.")
        guesses = 0
    return Engine(runner, _scheduler(components, settings), components.sampler, guesses, drafter)


def _scheduler(components: Components, settings: Settings) -> Scheduler:
    plan, limits = components.plan, components.limits
    caching = settings.enable_prefix_caching and components.name != "sequential"
    caches, idle, size = plan.caches, plan.idle, plan.footprint
    windows = WindowGroup(caches.window_blocks, components.window, size.window_blocks, idle.window_blocks)
    pool = BlockPool(
        caches.blocks,
        size.block_size,
        caching=caching,
        max_idle=idle.blocks,
        windows=windows if caches.window_blocks else None,
        states=StateGroup(caches.states, idle.states) if caches.states else None,
    )
    return Scheduler(
        pool,
        max_sequences=limits.sequences,
        max_tokens=limits.tokens,
        max_logits=limits.logits,
        max_tokens_beside_streams=limits.tokens_beside_streams,
    )
