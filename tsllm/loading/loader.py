"""From a checkpoint and settings to an engine that has served its first request."""

import gc
import logging
import time
from collections.abc import Callable

from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.adapters import AdapterTable
from tsllm.engine.defaults import Defaults
from tsllm.engine.engine import Engine
from tsllm.engine.input_processor import InputProcessor
from tsllm.errors import ModelError, UnsuitedError
from tsllm.loading.backends.opening import open_for_serving
from tsllm.loading.components import Components
from tsllm.loading.disk_cache import attach_disk_cache, open_folder
from tsllm.loading.engines import make_engine, make_pooling_engine, warm_up
from tsllm.loading.loaded_model import LoadedModel
from tsllm.loading.lora_manager import AdapterStore, LoraManager
from tsllm.loading.lora_store import LoraStore
from tsllm.loading.selection import why_not_native
from tsllm.platform.devices import Gpu, find_gpu
from tsllm.platform.host import bind_to_node
from tsllm.settings import Settings
from tsllm.text.templates.chat_format import ChatFormat
from tsllm.text.templates.images import ImageMarkup
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.text.tokenizer.tokenizer import has_tokenizer
from tsllm.utils.fallbacks import fall_back, fallbacks
from tsllm.utils.findings import enforce
from tsllm.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)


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
    backend = open_for_serving(checkpoint, settings, gpu, why_not)
    weights = backend.weights
    prefix_folder = open_folder(settings, weights.task, gpu, why_not)
    pools, tokenizer = weights.task != "generate", None
    if has_tokenizer(checkpoint.folder) or pools:
        tokenizer = load_tokenizer(checkpoint, trust_remote_code=settings.trust_remote_code)
    chat_format = ChatFormat.load(checkpoint.folder, tokenizer, settings) if tokenizer else None
    overrides = settings.override_generation_config
    defaults = Defaults.read(checkpoint, tokenizer, overrides, weights.vocab_size, weights.task)
    additions = backend.open_additions(tokenizer)
    enforce(additions.warnings)
    pooling_config = additions.pooling_config

    components = backend.load(tokenizer, additions)
    table = AdapterTable(lora.name for lora in additions.loras)
    inputs = InputProcessor(
        tokenizer,
        defaults,
        weights.vocab_size,
        components.plan.max_model_len,
        weights.task,
        table,
        settings.fim_template,
    )
    embedder = image_encoder = None
    if pooling_config:
        engine, embedder = make_pooling_engine(backend, components, inputs, pooling_config)
    else:
        engine = make_engine(components, settings)
    if not (components.follow or pools):
        warm_up(engine, inputs)
    disk = attach_disk_cache(engine, backend, prefix_folder) if prefix_folder else None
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
    store = LoraStore(backend, tokenizer, components.adapters, components.plan, additions.loras)
    shared_store, limit_threads = _on_all_ranks(components, engine, store)
    loras = LoraManager(engine, table, shared_store)
    thread_limits = [limit_threads, *([vision.tower.limit_threads] if vision else ())]
    parts = engine, inputs, chat_format, components.plan, components.name, components.follow
    return LoadedModel(*parts, loras, thread_limits, embedder, image_encoder, additions.why_text_only, disk)


def _on_all_ranks(
    components: Components, engine: Engine, store: LoraStore
) -> tuple[AdapterStore, Callable[[int], object]]:
    """The store of adapters and the limit on threads, for as many ranks as there are."""
    if not (ranks := components.ranks):
        return store, components.limit_threads
    from tsllm.loading.lora_ranks import RankedLoraStore  # both import torch
    from tsllm.runners.ranks import on_all_ranks

    limit_threads = on_all_ranks(ranks, "limit_threads", components.limit_threads)
    return RankedLoraStore(store, ranks, engine), lambda count: engine.between_steps(lambda: limit_threads(count))
