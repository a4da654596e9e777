"""Turns a description's layers into the flat list of blocks that the native core runs."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tsllm.models.blocks import (
    Attention,
    Block,
    Branch,
    DeltaRule,
    LatentAttention,
    Layer,
    LayerInput,
    LayerNorm,
    Mamba2,
    Matrix,
    NgramEmbedding,
    Norm,
    Residual,
    ShortConv,
)
from tsllm.models.rope import Rope
from tsllm.models.weights import DescribedWeights
from tsllm.native import structs as native
from tsllm.native.objects import KvCache, KvCacheView, NativeModel, PackedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.cpu.index_cache import IndexCache
from tsllm.runners.cpu.structures import Structures, native_rope, native_vector

# The streams: the residual, a residual's branches and one branch before their norms, and the tokens' embeddings.
# In a model with hyper-connections, RESIDUAL is what the last of them has mixed from the residual streams.
RESIDUAL, _SUM, _BRANCH, EMBEDDING = range(4)
HYPER = 4  # the first of the residual streams, for reading them; and all of them, for KeepWanted
HIDDEN = _SUM  # after the last layer: the hidden states that a prediction head takes


class Place(NamedTuple):
    """Where a layer's keys and values are."""

    cache: KvCache | KvCacheView
    layer: int  # within the cache
    group: int  # which of a span's block tables belongs to the cache


class BlockList:
    """A native model, with the packed weights and caches that it points to. `places` are by Attention.cache."""

    model: NativeModel

    def __init__(
        self,
        weights: DescribedWeights,
        runtime: Runtime,
        packed_weights: dict[Matrix, PackedWeights],
        places: dict[int, Place],
        ropes: list[Rope],
    ) -> None:
        self.weights, self.runtime, self.packed_weights, self.places = weights, runtime, packed_weights, places
        self.structures, self._ropes = Structures(packed_weights, weights.floats), ropes
        self.index_caches: dict[int, IndexCache] = {}  # by Attention.cache

    def read_hidden(self, rows: int) -> np.ndarray:
        """What a prediction head takes of the last step. Several residual streams come unmixed, side by side."""
        if (streams := self.weights.description.streams) == 1:
            return self.model.read_stream(HIDDEN, rows)
        return np.hstack([self.model.read_stream(HYPER + stream, rows) for stream in range(streams)])

    def _start(self, sizes: dict[str, int], *, has_given_positions: bool = False) -> None:
        """`sizes` are those of NativeModel. With `has_given_positions`, ropes take those in the tokens' details."""
        ropes = [
            native_rope(replace(rope, axes=rope.axes or (0,) * len(rope.frequencies) * has_given_positions))
            for rope in self._ropes
        ]
        self.model = NativeModel(self.runtime, ropes, **sizes)

    def _add_layers(self, layers: Sequence[Layer], kept_streams: int | None, image_layers: int = 0) -> None:
        """After the last block that has a cache or a state, the tokens that need no logits are dropped.

        `kept_streams` has a bit for each stream that is read after that. With None, no token is dropped.
        """
        residuals = [residual for layer in layers for residual in layer.residuals]
        cached = [each for each in residuals if any(_has_cache(branch.block) for branch in each.branches)]
        if kept_streams and not cached:
            self.model.add(native.KeepWanted(kept_streams))
        for number, layer in enumerate(layers, 1):
            for residual in layer.residuals:
                if connection := residual.hyper_connection:
                    self.model.add(self.structures.of(connection, output=RESIDUAL))
                if kept_streams and cached and residual is cached[-1]:
                    self._add_last_cached(residual, native.KeepWanted(kept_streams))
                else:
                    self._add_residual(residual)
                self._add_layer_norm(residual.sum_norm)
            if number <= image_layers:
                self.model.add(native.AddGiven(RESIDUAL, number))
            if layer.scale and (scale := float(self.weights.floats(layer.scale)[0])) != 1:
                self.model.add(self._wiring(None, RESIDUAL, RESIDUAL, scale=scale))

    def _add_layer_norm(self, norm: LayerNorm | None) -> None:
        if norm:
            self.model.add(self.structures.of(norm, stream=RESIDUAL, source=RESIDUAL))

    def _add_last_cached(self, residual: Residual, keep_wanted: ctypes.Structure) -> None:
        """Attention is cut in two: all tokens' keys and values, and then only the wanted tokens' queries."""
        branch = residual.branches[0]
        if len(residual.branches) > 1 or not isinstance(branch.block, Attention | LatentAttention):
            self._add_residual(residual)
            self.model.add(keep_wanted)
            return
        caching = self._block(branch.block, self._branch_wiring(branch, RESIDUAL))
        caching.query = caching.out = None
        if isinstance(branch.block, Attention):
            caching.gate = None
        self.model.add(caching)
        self.model.add(keep_wanted)
        unwritten: dict[str, Any] = dict.fromkeys(
            ("key", "value") if isinstance(branch.block, Attention) else ("latent",)
        )
        reading = replace(branch, block=replace(branch.block, **unwritten))
        self._add_residual(replace(residual, branches=(reading,)))

    def _add_residual(self, residual: Residual) -> None:
        if len(residual.branches) == 1 and not (residual.post_norm or residual.hyper_connection):
            self._add_branch(residual.branches[0], RESIDUAL, accumulate=True, scale=residual.scale)
            return
        for number, branch in enumerate(residual.branches):
            self._add_branch(branch, _SUM, accumulate=number > 0)
        total = self._wiring(residual.post_norm, _SUM, RESIDUAL, accumulate=True, scale=residual.scale)
        self.model.add(native.InjectStreams(_SUM) if residual.hyper_connection else total)

    def _add_branch(self, branch: Branch, output: int, *, accumulate: bool, scale: float = 1.0) -> None:
        if branch.post_norm:
            self.model.add(self._block(branch.block, self._branch_wiring(branch, _BRANCH)))
            self.model.add(self._wiring(branch.post_norm, _BRANCH, output, accumulate=accumulate, scale=scale))
        else:
            wiring = self._branch_wiring(branch, output, accumulate=accumulate, scale=scale)
            self.model.add(self._block(branch.block, wiring))

    def _branch_wiring(self, branch: Branch, output: int, *, accumulate: bool = False, scale: float = 1.0) -> Any:
        """A block applies an RMS norm itself. A layer norm is a block of its own, which this adds."""
        if not isinstance(branch.norm, LayerNorm):
            return self._wiring(branch.norm, RESIDUAL, output, accumulate=accumulate, scale=scale)
        self.model.add(self.structures.of(branch.norm, stream=_BRANCH, source=RESIDUAL))
        return self._wiring(None, _BRANCH, output, accumulate=accumulate, scale=scale)

    def _wiring(
        self, norm: Norm | None, source: int, output: int, *, accumulate: bool = False, scale: float = 1.0
    ) -> Any:
        return native.Wiring(self.structures.of(norm) or native.Norm(), source, output, accumulate, scale)

    def _block(self, block: Block, wiring: ctypes.Structure) -> Any:
        if isinstance(block, NgramEmbedding):  # it adds to the residual streams itself
            constants = self.weights.hashes[block]._asdict()
            return self.structures.of(block, **{name: each.ctypes.data for name, each in constants.items()})
        placed: dict[str, Any] = {"wiring": wiring}
        if isinstance(block, Attention | LatentAttention):
            cache, layer, group = self.places[block.cache]
            rope = self._ropes.index(block.rope) if block.rope else -1
            placed |= {"cache": cache.handle, "layer": layer, "group": group, "rope": rope}
            if isinstance(block, Attention) and block.indexer:
                placed["indexer"] = self.structures.of(block.indexer, **self.index_caches[block.cache].placed)
            if isinstance(block, Attention) and (bias := block.position_bias):
                placed["position_bias"] = native_vector(bias.by_offset(self.weights.floats(bias.table)).ravel())
        elif isinstance(block, LayerInput):
            placed["source"] = EMBEDDING
        return self.structures.of(block, **placed)


def _has_cache(block: Block) -> bool:
    is_recurrent = isinstance(block, ShortConv | DeltaRule | Mamba2 | NgramEmbedding)
    return (
        is_recurrent or isinstance(block, LatentAttention) or (isinstance(block, Attention) and block.key is not None)
    )
