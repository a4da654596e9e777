"""The fastest way to run a transformers model that is confirmed to be right."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from tsllm.checkpoints.parameters import Slot
from tsllm.errors import ModelError, SettingsError, UnsuitedError
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import Runner
from tsllm.runners.hf.load_check import NUM_BLOCKS, LoadCheck
from tsllm.runners.hf.modeling.architecture import Architecture
from tsllm.runners.hf.modeling.decoder import Decoder, failure_as_unsuited
from tsllm.runners.hf.modeling.parameters import HfWeights
from tsllm.runners.hf.modeling.sharding import shard
from tsllm.runners.hf.packed.attention import PagedAttention, TorchAttention, torch_block_bytes
from tsllm.runners.hf.packed.layers import PACKABLE_KINDS, AttentionCall, learn_layers
from tsllm.runners.hf.packed.native_attention import NativeAttention, native_block_bytes
from tsllm.runners.hf.packed.runner import PackedRunner
from tsllm.runners.hf.sequential.runner import Feeding, SequentialRunner
from tsllm.settings import Settings
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """One way to run the model."""

    name: str
    detail: str
    make: Callable[[int], Runner]  # for a number of blocks
    block_bytes: int
    sequence_bytes: int = 0  # that each running sequence holds, whatever its length
    replayable: bool = False  # by a CUDA graph
    confirm: Callable[[], None] | None = None  # a further check, which raises UnsuitedError


def why_not_packed(architecture: Architecture, settings: Settings) -> str | None:
    """What the configuration alone shows."""
    if kinds := architecture.layer_kinds - PACKABLE_KINDS:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(architecture.text_config, "attn_temperature_tuning", False):
        return "it scales its queries by their place in the row"
    if (switch := architecture.rope_switch) and (settings.max_model_len or 0) > switch:
        return f"LongRoPE gives sequences of over {switch} tokens other frequencies"
    return None


def expected_runner(architecture: Architecture, settings: Settings) -> tuple[str, str | None]:
    """The runner that a load is likely to choose, without any weights, and why it is not the packed one."""
    model, reason = architecture.model, why_not_packed(architecture, settings)
    if architecture.task != "generate":
        return "padded", None
    if settings.runner in ("packed", "sequential"):
        return settings.runner, None
    if not reason and getattr(model, "_is_stateful", False):
        reason = "it has recurrent layers"
    if not reason and not model._supports_attention_backend:
        reason = "its attention cannot be replaced"
    return "sequential" if reason else "packed", reason


def own_slots(weights: HfWeights, settings: Settings, rank: int) -> list[Slot]:
    """A rank's part of the weights. Raises if the settings ask for what the architecture rules out."""
    architecture, size = weights.architecture, settings.tensor_parallel_size
    if (size > 1 or settings.runner == "packed") and (reason := why_not_packed(architecture, settings)):
        asked = "tensor_parallel_size is set" if size > 1 else "runner is packed"
        raise SettingsError(f"{asked}, but {architecture.name} cannot be packed: {reason}.")
    return shard(architecture, weights.slots, rank, size) if size > 1 else weights.slots


def choose(decoder: Decoder, check: LoadCheck, settings: Settings, kv_format: str, max_positions: int) -> Candidate:
    reason = "the runner setting asks for this one" if settings.runner == "sequential" else None
    reason = reason or why_not_packed(decoder.architecture, settings)
    if reason is None:
        try:
            return _first_confirmed(decoder, check, _packed(decoder, kv_format, max_positions, settings))
        except UnsuitedError as error:
            reason = str(error)
    if settings.runner == "packed":
        raise SettingsError(f"runner is packed, but {decoder.architecture.name} cannot be packed: {reason}.")
    if settings.runner != "sequential":
        fall_back(logger, f"Not the packed runner: {reason}", logging.INFO)
    try:
        candidate = _first_confirmed(decoder, check, _sequential(decoder), quietly=True)
    except UnsuitedError as error:
        raise ModelError(
            f"{decoder.architecture.name} cannot be served rightly. Given a sequence piece by piece, {error}. "
            "It may not be a causal model."
        ) from error
    runner = candidate.make(0)
    assert isinstance(runner, SequentialRunner)
    short, longer = runner.cache_bytes(1), runner.cache_bytes(2)
    return Candidate(candidate.name, candidate.detail, candidate.make, KV_BLOCK * max(longer - short, 4), short)


def _first_confirmed(
    decoder: Decoder, check: LoadCheck, candidates: Iterator[Candidate], *, quietly: bool = False
) -> Candidate:
    failures: list[tuple[Candidate, UnsuitedError]] = []
    for candidate, shortcuts in itertools.product(candidates, (True, False)):
        decoder.use_shortcuts(shortcuts)
        try:
            if candidate.confirm:
                with failure_as_unsuited(), decoder.running():
                    candidate.confirm()
            check.confirm(candidate.make(NUM_BLOCKS))
        except UnsuitedError as error:
            failures.append((candidate, error))
            continue
        if failures and not quietly:
            fall_back(logger, f"Falling back from {failures[0][0].detail} to a plainer path: {failures[0][1]}.")
        return candidate
    raise failures[-1][1]


def _packed(decoder: Decoder, kv_format: str, max_positions: int, settings: Settings) -> Iterator[Candidate]:
    layers, place = learn_layers(decoder, max_positions), decoder.placement

    def maker(attention: Callable[[list[AttentionCall], int], PagedAttention]) -> Callable[[int], Runner]:
        return lambda blocks: PackedRunner(decoder, layers, attention(layers, blocks))

    plain = {"device": place.device, "dtype": place.dtype}
    if place.runtime and place.is_native:
        native = functools.partial(NativeAttention, runtime=place.runtime, kv_format=kv_format)
        yield Candidate(
            "packed", f"native attention, {kv_format} KV cache", maker(native), native_block_bytes(layers, kv_format)
        )
    if place.is_gpu:
        try:
            from tsllm.runners.hf.packed.gpu_runner import GpuPackedRunner
        except ImportError as error:
            fall_back(logger, f"Falling back to attention in plain torch, which is slow: {error}.")
        else:
            make = functools.partial(GpuPackedRunner, decoder, layers, settings.max_num_seqs, max_positions)

            def confirm() -> None:
                make(0).attention.confirm(max_positions)

            block_bytes = torch_block_bytes(layers, place.dtype)
            yield Candidate("packed", "Triton attention", make, block_bytes, replayable=True, confirm=confirm)
    reference = maker(functools.partial(TorchAttention, **plain))
    yield Candidate("packed", "attention in plain torch", reference, torch_block_bytes(layers, place.dtype))


def _sequential(decoder: Decoder) -> Iterator[Candidate]:
    model = decoder.model
    # Eager attention's memory is quadratic in a prompt's length, but the fused one has no soft cap.
    fused = model._supports_sdpa and model._can_set_attn_implementation()
    fused = fused and not getattr(decoder.architecture.text_config, "attn_logit_softcapping", None)

    def maker(feeding: Feeding, attention: str, positions: bool) -> Callable[[int], Runner]:
        return lambda blocks: SequentialRunner(decoder, feeding, attention, positions=positions)

    # A recurrence that forgets its state between chunks can be wrong by less than the noise of sixteen bits.
    recurrent = getattr(model, "_is_stateful", False) or decoder.architecture.layer_kinds & {"linear_attention", "conv"}
    feedings = list(Feeding)[bool(recurrent) and decoder.placement.dtype != torch.float32 :]
    for feeding, positions, attention in itertools.product(feedings, (True, False), ("sdpa", "eager")[not fused :]):
        yield Candidate(
            "sequential", f"{attention} attention, {feeding.value}", maker(feeding, attention, positions), 0
        )
