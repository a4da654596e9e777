"""Turns a description into the flat list of blocks that the native core runs."""

import ctypes
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from tsllm.models.blocks import (
    Attention,
    Block,
    Branch,
    DeltaRule,
    LayerInput,
    LayerNorm,
    Matrix,
    Norm,
    Residual,
    ShortConv,
    Vector,
)
from tsllm.models.weights import DescribedWeights
from tsllm.native import structs as native
from tsllm.native.objects import KvCache, NativeModel
from tsllm.native.runtime import Runtime
from tsllm.runners.base import CacheSizes
from tsllm.runners.cpu.adapters import CpuAdapters
from tsllm.runners.cpu.footprint import kv_layers
from tsllm.runners.cpu.packed_weights import load_packed_weights
from tsllm.scheduling.cache_specs import STATE

# The streams: the residual, a residual's branches and one branch before their norms, and the tokens' embeddings.
_RESIDUAL, _SUM, _BRANCH, _EMBEDDING = range(4)


class ExecutionPlan:
    """A native model, with the packed weights and caches that it points to."""

    def __init__(
        self,
        weights: DescribedWeights,
        runtime: Runtime,
        kv_format: str,
        sizes: CacheSizes,
        max_tokens: int,
    ) -> None:
        self._weights, description = weights, weights.description
        self._ropes = description.ropes
        self._packed_weights = load_packed_weights(weights, runtime)
        self.adapters = CpuAdapters(weights, self._packed_weights)
        # By caching layer: its cache, its number there, and which of a span's block tables it reads.
        self._places: dict[int, tuple[KvCache, int, int]] = {}
        self.caches: list[tuple[str, KvCache]] = []  # each with its cache group
        for (group, shape), layers in kv_layers(description).items():
            cache = KvCache(runtime, len(layers), shape, kv_format, sizes[group])
            self.caches.append((group, cache))
            table = description.paged_groups.index(group)
            self._places |= {layer: (cache, number, table) for number, layer in enumerate(layers)}
        ropes = [
            native.Rope(_vector(np.array(rope.frequencies)), rope.distance, rope.scale, _vector(np.array(rope.axes)))
            for rope in self._ropes
        ]
        widths = {"hidden": description.hidden, "vocab": description.vocab, "outputs": description.outputs}
        self.model = NativeModel(
            runtime, ropes, **widths, max_rows=max_tokens, state_slots=sizes[STATE], refines_ends=description.is_encoder
        )
        self._add_all()

    def _add_embedding(self) -> None:
        description = self._weights.description
        embed = native.Embed(self._convert(description.embedding), _RESIDUAL, description.embedding_scale)
        if description.positions:
            skipped = description.first_position * description.hidden
            embed.positions = _vector(self._weights.floats(description.positions)[skipped:])
        if description.segments:
            embed.segments = self._convert(description.segments)
        self.model.add(embed)
        self._add_layer_norm(description.embedding_norm)

    def _add_layer_norm(self, norm: LayerNorm | None) -> None:
        if norm:
            self.model.add(self._structure(norm, {"stream": _RESIDUAL}))

    def _add_all(self) -> None:
        description, add = self._weights.description, self.model.add
        self._add_embedding()
        kept = 1 << _RESIDUAL
        if any(isinstance(block, LayerInput) for block in description.blocks):
            add(self._wiring(None, _RESIDUAL, _EMBEDDING))
            kept |= 1 << _EMBEDDING

        # After the last block that has a cache or a state, tokens that need no logits can be dropped.
        residuals = [residual for layer in description.layers for residual in layer.residuals]
        last = [each for each in residuals if any(_has_cache(branch.block) for branch in each.branches)][-1]
        for number, layer in enumerate(description.layers, 1):
            for residual in layer.residuals:
                if residual is last:
                    self._add_last_cached(residual, native.KeepWanted(kept))
                else:
                    self._add_residual(residual)
                self._add_layer_norm(residual.sum_norm)
            if number <= description.image_layers:
                add(native.AddGiven(_RESIDUAL, number))
            if layer.scale and (scale := float(self._weights.floats(layer.scale)[0])) != 1:
                add(self._wiring(None, _RESIDUAL, _RESIDUAL, scale=scale))
        head, norm = self._convert(description.head), self._convert(description.final_norm) or native.Norm()
        add(native.Head(head, norm, _RESIDUAL, description.logit_scale, description.logit_softcap))

    def _add_last_cached(self, residual: Residual, keep_wanted: ctypes.Structure) -> None:
        """Attention is cut in two: all tokens' keys and values, and then only the wanted tokens' queries."""
        branch = residual.branches[0]
        if len(residual.branches) > 1 or not isinstance(branch.block, Attention):
            self._add_residual(residual)
            self.model.add(keep_wanted)
            return
        caching = self._block(branch.block, self._wiring(branch.norm, _RESIDUAL, _RESIDUAL))
        caching.query = caching.gate = caching.out = None
        self.model.add(caching)
        self.model.add(keep_wanted)
        reading = replace(branch, block=replace(branch.block, key=None, value=None))
        self._add_residual(replace(residual, branches=(reading,)))

    def _add_residual(self, residual: Residual) -> None:
        if len(residual.branches) == 1 and not residual.post_norm:
            self._add_branch(residual.branches[0], _RESIDUAL, accumulate=True, scale=residual.scale)
            return
        for number, branch in enumerate(residual.branches):
            self._add_branch(branch, _SUM, accumulate=number > 0)
        self.model.add(self._wiring(residual.post_norm, _SUM, _RESIDUAL, accumulate=True, scale=residual.scale))

    def _add_branch(self, branch: Branch, output: int, *, accumulate: bool, scale: float = 1.0) -> None:
        if branch.post_norm:
            self.model.add(self._block(branch.block, self._wiring(branch.norm, _RESIDUAL, _BRANCH)))
            self.model.add(self._wiring(branch.post_norm, _BRANCH, output, accumulate=accumulate, scale=scale))
        else:
            wiring = self._wiring(branch.norm, _RESIDUAL, output, accumulate=accumulate, scale=scale)
            self.model.add(self._block(branch.block, wiring))

    def _wiring(
        self, norm: Norm | None, source: int, output: int, *, accumulate: bool = False, scale: float = 1.0
    ) -> Any:
        return native.Wiring(self._convert(norm) or native.Norm(), source, output, accumulate, scale)

    def _block(self, block: Block, wiring: ctypes.Structure) -> Any:
        placed: dict[str, Any] = {"wiring": wiring}
        if isinstance(block, Attention):
            cache, layer, group = self._places[block.cache]
            rope = self._ropes.index(block.rope) if block.rope else -1
            placed |= {"cache": cache.handle, "layer": layer, "group": group, "rope": rope}
        elif isinstance(block, LayerInput):
            placed["source"] = _EMBEDDING
        return self._structure(block, placed)

    def _structure(self, part: Any, placed: dict[str, Any]) -> Any:
        """The native structure with the part's name. Each field comes from `placed`, or from the part's own."""
        kind = getattr(native, type(part).__name__)
        values = {name: self._convert(getattr(part, name)) for name, _ in kind._fields_ if name not in placed}
        return kind(**placed, **{name: value for name, value in values.items() if value is not None})

    def _convert(self, part: Any) -> Any:
        if isinstance(part, Matrix):
            return self._packed_weights[part].handle
        if isinstance(part, Vector):
            return _vector(self._weights.floats(part))
        return self._structure(part, {}) if is_dataclass(part) else part


def _has_cache(block: Block) -> bool:
    return isinstance(block, ShortConv | DeltaRule) or (isinstance(block, Attention) and block.key is not None)


def _vector(values: np.ndarray) -> Any:
    if not len(values):
        return native.Vector()
    copy = (ctypes.c_float * len(values)).from_buffer_copy(values.astype(np.float32).data)
    return native.Vector(copy, len(values))  # which keeps the copy alive
