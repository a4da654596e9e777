"""From a checkpoint and settings to an engine that has served its first request."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, cast

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.engine.defaults import Defaults
from tsllm.engine.embedder import Embedder
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.engine.pooling import PoolingEngine
from tsllm.errors import ModelError, RequestError, SettingsError, UnsuitedError, shown
from tsllm.loading.additions import Additions
from tsllm.loading.backends.described import load_described
from tsllm.loading.components import Components
from tsllm.loading.draft import open_draft
from tsllm.loading.memory import MemoryPlan
from tsllm.loading.selection import open_described_weights, open_hf_weights, why_not_native
from tsllm.models.weights import DescribedWeights
from tsllm.platform.devices import Gpu, find_gpu
from tsllm.platform.host import bind_to_node
from tsllm.runners.base import QueuingRunner
from tsllm.sampling.base import QueuingSampler
from tsllm.sampling.params import SamplingParams
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.groups import WindowGroup
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.states import StateGroup
from tsllm.settings import Settings
from tsllm.speculation.draft_model import Drafter
from tsllm.text.templates.chat_format import ChatFormat, ChatPrompt
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.templates.images import ImageMarkup, ImagePart
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer, has_tokenizer
from tsllm.utils.fallbacks import fall_back, fallbacks
from tsllm.utils.findings import enforce
from tsllm.vision.encoder import ImageEncoder

if TYPE_CHECKING:
    from tsllm.runners.hf.modeling.parameters import HfWeights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    input_processor: InputProcessor
    chat_format: ChatFormat | None  # None without a tokenizer
    plan: MemoryPlan
    runner_name: str
    follow: Callable[[], NoReturn] | None  # on a rank other than 0, which must call this and leave the engine alone
    embedder: Embedder | None = None  # of a model that embeds or reranks
    image_encoder: ImageEncoder | None = None
    why_blind: str = ""  # without an image_encoder

    def require_embedder(self, task: str) -> Embedder:
        self.input_processor.require_task(task)
        assert self.embedder
        return self.embedder

    def check_images(self, images: Sequence[ImagePart]) -> None:
        """Before a conversation is rendered."""
        if images and not self.image_encoder:
            message = f"{images[0].param} is an image, and this model takes only text: {self.why_blind}."
            raise RequestError(message, images[0].param, code="images_not_supported")
        if self.image_encoder:
            self.image_encoder.check_count(len(images))

    def encode_chat(self, prompt: ChatPrompt, *, only_ids: bool = False) -> list[int]:
        """The ids of a rendered conversation. They carry its images' embeddings, unless `only_ids`."""
        if prompt.images and self.image_encoder:
            return self.image_encoder.prompt(prompt.text, prompt.images, only_ids=only_ids)
        return self.input_processor.encode(prompt.text, add_special_tokens=False)

    @property
    def chat_template(self) -> ChatTemplate | None:
        return self.chat_format.template if self.chat_format else None


def load_model(checkpoint: Checkpoint, settings: Settings, assigned_gpu: int | None = 0) -> LoadedModel:
    """Everything that can be refused is refused before the weights are read."""
    if settings.numa_node is not None:
        bind_to_node(settings.numa_node)
    with fallbacks(allowed=settings.allow_fallbacks):
        gpu = find_gpu(settings.wanted_device, assigned_gpu)
        reason = why_not_native(checkpoint, settings, on_gpu=gpu is not None)
        if reason or not gpu:
            return _load(checkpoint, settings, gpu, reason)
        try:
            return _load(checkpoint, settings, gpu, None)
        except UnsuitedError as error:
            if settings.runner == "native":
                raise ModelError(f"runner is native, but on the {gpu.name} {error}. Leave runner at auto.") from error
            reason = f"on the {gpu.name} {error}"
            fall_back(logger, f"Falling back from the native runner to transformers' modules: {reason}.")
        gc.collect()  # the first attempt's weights are still on the GPU
        return _load(checkpoint, settings, gpu, reason)


def _load(checkpoint: Checkpoint, settings: Settings, gpu: Gpu | None, why_not: str | None) -> LoadedModel:
    """`why_not` is the reason not to take the native runner."""
    started = time.perf_counter()
    weights = _open_weights(checkpoint, settings, gpu, why_not)
    pools, tokenizer = weights.task != "generate", None
    if has_tokenizer(checkpoint.folder) or pools:
        tokenizer = load_tokenizer(checkpoint, trust_remote_code=settings.trust_remote_code)
    chat_format = ChatFormat.load(checkpoint.folder, tokenizer, settings) if tokenizer else None
    overrides = settings.override_generation_config
    defaults = Defaults.read(checkpoint, tokenizer, overrides, weights.vocab_size, weights.task)
    additions = Additions.open(checkpoint, weights, tokenizer, settings)
    enforce(additions.warnings)
    pooling_config = additions.pooling_config

    components = _load_runner(checkpoint, weights, tokenizer, settings, gpu, additions)
    names = tuple(lora.name for lora in additions.loras)
    inputs = InputProcessor(tokenizer, defaults, weights.vocab_size, components.plan.max_model_len, weights.task, names)
    embedder = image_encoder = None
    if pooling_config:
        engine, embedder = _pooling_parts(weights, components, inputs, pooling_config, settings)
    else:
        engine = _engine(components, settings)
    if not (components.follow or pools):
        _warm_up(engine, inputs)
    if (vision := additions.vision) and chat_format:
        longest_run = components.limits.overshoot
        image_encoder = ImageEncoder(
            vision.processor, vision.tower, vision.vision_config, longest_run, inputs, settings
        )
        chat_format.image_markup = ImageMarkup.probe(chat_format.template, vision.processor.marker, image_encoder.token)
    logger.info(
        "%s runner ready in %.1f s: %s, up to %d tokens a step",
        *(components.name.capitalize(), time.perf_counter() - started, components.detail, components.limits.tokens),
    )
    parts = engine, inputs, chat_format, components.plan, components.name, components.follow
    return LoadedModel(*parts, embedder, image_encoder, additions.why_blind)


def _dtype(checkpoint: Checkpoint, settings: Settings, gpu: Gpu | None) -> str:
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return gpu.dtype(settings.dtype, stored) if gpu else "float32"


def _open_weights(checkpoint: Checkpoint, settings: Settings, gpu: Gpu | None, why_not: str | None) -> Weights:
    if not gpu and (settings.dtype == "float16" or (settings.dtype == "bfloat16" and why_not)):
        logger.warning("dtype is %s, which this runner has only on a GPU: it computes in float32", settings.dtype)
    if why_not:
        if settings.runner == "auto":
            fall_back(logger, f"Not the native runner: {why_not}", logging.INFO)
        return open_hf_weights(checkpoint, settings, _dtype(checkpoint, settings, gpu))
    in_bfloat16, keeps_fp8 = settings.dtype == "bfloat16" and not gpu, bool(gpu and gpu.fp8)
    weights = open_described_weights(checkpoint, settings, in_bfloat16=in_bfloat16, keeps_fp8=keeps_fp8)
    if gpu:
        weights.unrotate()
    if unknown := weights.description.unknown_keys:
        logger.warning("runner is %s, which ignores these keys of config.json: %s", settings.runner, shown(unknown))
    return weights


def _load_runner(
    checkpoint: Checkpoint,
    weights: Weights,
    tokenizer: Tokenizer | None,
    settings: Settings,
    gpu: Gpu | None,
    additions: Additions,
) -> Components:
    if isinstance(weights, DescribedWeights) and gpu:
        from tsllm.loading.backends.gpu import load_gpu  # torch and Triton take seconds to import

        if settings.speculation == "draft":
            raise SettingsError("A draft model runs only on a CPU. On a GPU, set speculation to ngram or none.")
        return load_gpu(weights, settings, gpu, _dtype(checkpoint, settings, gpu), additions)
    if isinstance(weights, DescribedWeights):
        return load_described(weights, settings, open_draft(checkpoint, weights, tokenizer, settings), additions)
    from tsllm.loading.backends.hf import load_hf, load_hf_pooling

    weights = cast("HfWeights", weights)
    return (
        load_hf(weights, settings, gpu, additions)
        if weights.task == "generate"
        else load_hf_pooling(weights, settings, gpu)
    )


def _warm_up(engine: Engine, inputs: InputProcessor) -> None:
    generation = inputs.prepare([0], SamplingParams(max_tokens=1, temperature=0))
    engine.add(generation)
    while engine.busy:
        engine.step()
    if generation.error:
        raise ModelError("The warm-up token's logits are not finite: the weights hold NaN or infinity.")


def _pooling_parts(
    weights: Weights, components: Components, inputs: InputProcessor, pooling_config: PoolingConfig, settings: Settings
) -> tuple[Engine, Embedder]:
    """Only a decoder that is pooled by its last token has a use for the prefix cache."""
    description = weights.description if isinstance(weights, DescribedWeights) else None
    is_whole = description is None or description.is_encoder
    has_segments = description is None or bool(description.segments and description.segments.size > description.hidden)
    scheduler = _scheduler(components, settings, caching=not is_whole and pooling_config.modes == ("lasttoken",))
    engine = PoolingEngine(components.runner, scheduler, components.sampler)
    embedder = Embedder(inputs, pooling_config, is_whole=is_whole, has_segments=has_segments)
    (warm_up,) = embedder.pairs("a", ["a"], True) if weights.task == "rerank" else embedder.texts(["a"], "", True)
    engine.add(warm_up)
    try:
        while engine.busy:
            engine.step()
        embedder.width = len(warm_up.vector())
    except Exception as error:  # transformers' code too
        raise ModelError(f"The model fails on a plain text: {error}") from error
    return engine, embedder


def _engine(components: Components, settings: Settings) -> Engine:
    runner, guesses, drafter = components.runner, settings.num_speculative_tokens if settings.speculation else 0, None
    if guesses and components.name == "sequential":
        fall_back(logger, "Falling back to no speculation: a model's own cache cannot take back a wrong guess.")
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
        fall_back(logger, "Falling back to no speculation: a draft model needs the native runner.")
        guesses = 0
    if components.queues_steps and not guesses:  # guessing needs the last token before a step is planned
        sampler = cast(QueuingSampler, components.sampler)
        return OverlappedEngine(cast(QueuingRunner, runner), _scheduler(components, settings), sampler)
    return Engine(runner, _scheduler(components, settings), components.sampler, guesses, drafter)


def _scheduler(components: Components, settings: Settings, *, caching: bool = True) -> Scheduler:
    plan, limits = components.plan, components.limits
    caching = caching and settings.enable_prefix_caching and components.name != "sequential"
    caches, idle, size = plan.caches, plan.idle, plan.footprint
    windows = WindowGroup(caches.window_blocks, components.window, size.window_blocks, idle.window_blocks)
    pool = BlockManager(
        caches.blocks,
        size.block_size,
        caching=caching,
        max_idle=idle.blocks,
        windows=windows if caches.window_blocks else None,
        states=StateGroup(caches.states, idle.states) if caches.states else None,
    )
    if plan.reservation:
        plan.reservation.govern(pool)
    return Scheduler(
        pool,
        max_sequences=limits.sequences,
        max_tokens=limits.tokens,
        max_logits=limits.logits,
        max_tokens_beside_streams=limits.tokens_beside_streams,
    )
