"""From a checkpoint and settings to an engine that has generated its first token."""

import logging
import time
from dataclasses import dataclass

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.weights import Weights
from tsllm.engine.defaults import Defaults
from tsllm.engine.engine import Engine
from tsllm.engine.intake import Intake
from tsllm.engine.memory import MemoryPlan, plan_memory
from tsllm.engine.params import SamplingParams
from tsllm.engine.sampler import Sampler
from tsllm.errors import ModelError
from tsllm.host import available_memory
from tsllm.native.runtime import Runtime
from tsllm.runners.native.runner import NativeRunner, footprint
from tsllm.scheduling.blocks import BlockPool
from tsllm.scheduling.scheduler import Scheduler
from tsllm.settings import Settings
from tsllm.text.chat_template import ChatTemplate
from tsllm.text.tokenizer import Tokenizer, has_tokenizer

logger = logging.getLogger(__name__)

# Tokens in a step: enough for nearly full speed while streams are running, and more while none is.
_TOKENS_PER_THREAD = 72
_MOST_TOKENS = 576
_WITHOUT_STREAMS = 4
_LEAST_LOGIT_ROWS = 64


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    intake: Intake
    chat_template: ChatTemplate | None  # None without a tokenizer
    plan: MemoryPlan


def load_model(checkpoint: Checkpoint, settings: Settings) -> LoadedModel:
    """Everything that can be refused is refused before the weights are read."""
    started = time.perf_counter()
    weights = Weights(checkpoint, settings.quantization)
    tokenizer = Tokenizer(checkpoint.folder) if has_tokenizer(checkpoint.folder) else None
    template = ChatTemplate(checkpoint.folder, tokenizer, settings.chat_template) if tokenizer else None
    defaults = Defaults.read(checkpoint, tokenizer, settings.override_generation_config)

    kv_format = settings.kv_cache_dtype
    if kv_format == "auto":  # unquantized means that nothing is rounded
        kv_format = "float16" if weights.quantization else "float32"
    formats = {weights.layer_format, weights.embedding_format}
    runtime = Runtime.checked(settings.instruction_set, settings.num_threads, formats, kv_format)
    usual = max(2 * settings.max_num_seqs, min(_TOKENS_PER_THREAD * runtime.threads, _MOST_TOKENS))
    max_tokens = settings.max_num_batched_tokens or _WITHOUT_STREAMS * usual
    max_logits = min(max_tokens, max(settings.max_num_seqs, _LEAST_LOGIT_ROWS))
    plan = plan_memory(footprint(weights, kv_format, max_tokens, max_logits), settings, available_memory())
    logger.info("%s", plan.describe())
    if not settings.max_model_len and plan.max_model_len < plan.footprint.max_positions:
        logger.warning(
            "max_model_len is %d, not the model's %d, because the KV cache holds no more",
            plan.max_model_len,
            plan.footprint.max_positions,
        )

    runner = NativeRunner(
        weights, runtime, kv_format=kv_format, num_blocks=plan.num_blocks, max_tokens=max_tokens, max_logits=max_logits
    )
    pool = BlockPool(
        plan.num_blocks,
        plan.footprint.block_size,
        caching=settings.enable_prefix_caching,
        max_idle=plan.max_idle_blocks,
    )
    scheduler = Scheduler(
        pool,
        max_sequences=settings.max_num_seqs,
        max_tokens=max_tokens,
        max_logits=max_logits,
        max_tokens_beside_streams=settings.max_num_batched_tokens or usual,
    )
    engine = Engine(runner, scheduler, Sampler(runtime), settings.num_speculative_tokens if settings.speculation else 0)
    intake = Intake(tokenizer, defaults, runner.vocab_size, plan.max_model_len)

    warm_up = intake.prepare([0], SamplingParams(max_tokens=1, temperature=0))
    engine.add(warm_up)
    engine.step()
    if warm_up.error:
        raise ModelError("The warm-up token's logits are not finite: the weights hold NaN or infinity.")
    logger.info(
        "Native runner ready in %.1f s: %s kernels, %d threads, %s weights, %s KV cache, up to %d tokens a step",
        *(time.perf_counter() - started, runtime.instruction_set, runtime.threads),
        *(weights.layer_format, kv_format, max_tokens),
    )
    return LoadedModel(engine, intake, template, plan)
