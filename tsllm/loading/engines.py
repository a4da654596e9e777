"""Puts an engine and its scheduler around a loaded runner, and warms it up."""

import logging
from typing import cast

from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.engine.embedder import Embedder
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.engine.pooling import PoolingEngine
from tsllm.errors import ModelError
from tsllm.loading.backends.base import Backend
from tsllm.loading.components import Components
from tsllm.runners.base import QueuingRunner
from tsllm.sampling.base import QueuingSampler
from tsllm.sampling.params import SamplingParams
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.scheduler import Scheduler
from tsllm.settings import Settings
from tsllm.speculation.draft_model import ModelDrafter
from tsllm.speculation.draft_policy import DraftPolicy
from tsllm.speculation.drafter import Drafter
from tsllm.speculation.head_drafter import HeadDrafter
from tsllm.speculation.ngram_drafter import NgramDrafter
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)


def warm_up(engine: Engine, inputs: InputProcessor) -> None:
    generation = inputs.prepare([0], SamplingParams(max_tokens=1, temperature=0))
    engine.add(generation)
    while engine.busy:
        engine.step()
    if generation.error:
        raise ModelError("The warm-up token's logits are not finite: the weights hold NaN or infinity.")


def make_pooling_engine(
    backend: Backend, components: Components, inputs: InputProcessor, pooling_config: PoolingConfig
) -> tuple[Engine, Embedder]:
    """Only a decoder that is pooled by its last token has a use for the prefix cache."""
    settings, is_whole = backend.settings, backend.reads_whole_texts
    scheduler = _scheduler(components, settings, caching=not is_whole and pooling_config.modes == ("lasttoken",))
    engine = PoolingEngine(components.runner, scheduler, components.sampler)
    embedder = Embedder(inputs, pooling_config, is_whole=is_whole, has_segments=backend.has_segments)
    (text,) = embedder.pairs("a", ["a"], True) if embedder.prefers_pairs else embedder.texts(["a"], "", True)
    engine.add(text)
    try:
        while engine.busy:
            engine.step()
        embedder.width = len(text.vector())
    except Exception as error:  # transformers' code too
        raise ModelError(f"The model fails on a plain text: {error}") from error
    return engine, embedder


def make_engine(components: Components, settings: Settings) -> Engine:
    runner, scheduler = components.runner, _scheduler(components, settings)
    if _speculates(components, settings):  # which needs the last token before a step is planned
        drafter = _drafter(components, settings, scheduler)
        return Engine(runner, scheduler, components.sampler, settings.num_speculative_tokens, drafter)
    if components.queues_steps:
        return OverlappedEngine(cast(QueuingRunner, runner), scheduler, cast(QueuingSampler, components.sampler))
    return Engine(runner, scheduler, components.sampler)


def _speculates(components: Components, settings: Settings) -> bool:
    if not settings.demands_speculation:
        return settings.speculation == "auto" and components.is_batch_invariant
    if components.name == "sequential":
        obstacle = "a model's own cache cannot take back a rejected draft token"
    elif settings.speculation == "draft" and not (components.draft or components.prediction_head):
        obstacle = "a draft model needs the native runner"
    else:
        return True
    fall_back(logger, f"Falling back to no speculation: {obstacle}.")
    return False


def _drafter(components: Components, settings: Settings, scheduler: Scheduler) -> Drafter | None:
    policy = DraftPolicy(recomputes=bool(scheduler.block_manager.states))
    if draft := components.draft:
        return ModelDrafter(
            draft.runner,
            _scheduler(draft, settings),
            draft.sampler,
            policy,
            target_vocab_size=components.runner.vocab_size,
            max_length=draft.plan.max_model_len,
        )
    if head := components.prediction_head:
        return HeadDrafter(head, scheduler.block_manager, components.sampler, policy, components.runner.vocab_size)
    return NgramDrafter(policy) if settings.speculation == "auto" else None


def _scheduler(components: Components, settings: Settings, *, caching: bool = True) -> Scheduler:
    plan, limits = components.plan, components.limits
    caching = caching and settings.enable_prefix_caching and components.name != "sequential"
    size = plan.footprint
    pool = BlockManager(size.groups, plan.caches, size.block_size, caching=caching, max_idle=plan.idle)
    if plan.reservation:
        plan.reservation.govern(pool)
    return Scheduler(
        pool,
        max_sequences=limits.sequences,
        max_tokens=limits.tokens,
        max_logits=limits.logits,
        max_tokens_beside_streams=limits.tokens_beside_streams,
    )
