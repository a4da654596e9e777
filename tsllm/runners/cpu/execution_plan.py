"""A described model as the native core runs it: its weights, its caches and its list of blocks."""

from tsllm.models.blocks import LayerInput
from tsllm.models.weights import DescribedWeights
from tsllm.native import structs as native
from tsllm.native.objects import KvCache
from tsllm.native.runtime import Runtime
from tsllm.runners.base import CacheSizes
from tsllm.runners.cpu.adapters import CpuAdapters
from tsllm.runners.cpu.block_list import EMBEDDING, HIDDEN, HYPER, RESIDUAL, BlockList, Place
from tsllm.runners.cpu.footprint import kv_layers
from tsllm.runners.cpu.index_cache import IndexCache
from tsllm.runners.cpu.packed_weights import load_packed_weights
from tsllm.runners.cpu.structures import native_vector
from tsllm.scheduling.cache_specs import STATE


class ExecutionPlan(BlockList):
    """With `keeps_hidden`, a step leaves its hidden states in the stream HIDDEN.

    They are every token's if the description has a prediction head, and otherwise those of the tokens with logits.
    """

    def __init__(
        self,
        weights: DescribedWeights,
        runtime: Runtime,
        kv_format: str,
        sizes: CacheSizes,
        max_tokens: int,
        *,
        keeps_hidden: bool = False,
    ) -> None:
        description = weights.description
        super().__init__(weights, runtime, load_packed_weights(weights, runtime), {}, description.ropes)
        self.adapters = CpuAdapters(weights, self.packed_weights)
        self.caches: list[tuple[str, KvCache | IndexCache]] = []  # each with its cache group
        for (group, shape), layers in kv_layers(description).items():
            cache = KvCache(runtime, len(layers), shape, kv_format, sizes[group])
            self.caches.append((group, cache))
            table = description.paged_groups.index(group)
            self.places |= {layer: Place(cache, number, table) for number, layer in enumerate(layers)}
        for block in description.attentions:
            if block.indexer:
                self.index_caches[block.cache] = IndexCache(block.indexer, sizes[block.cache_group])
                self.caches.append((block.cache_group, self.index_caches[block.cache]))
        widths = {"hidden": description.hidden, "vocab": description.vocab, "outputs": description.outputs}
        self._start(
            widths | {"max_rows": max_tokens, "state_slots": sizes[STATE], "refines_ends": description.is_encoder}
        )
        self._add_all(keeps_hidden)

    def _add_embedding(self) -> None:
        description = self.weights.description
        embed = native.Embed(self.structures.of(description.embedding), RESIDUAL, description.embedding_scale)
        if description.positions:
            skipped = description.first_position * description.hidden
            embed.positions = native_vector(self.weights.floats(description.positions)[skipped:])
        if description.segments:
            embed.segments = self.structures.of(description.segments)
        self.model.add(embed)
        self._add_layer_norm(description.embedding_norm)

    def _add_all(self, keeps_hidden: bool) -> None:
        description, add = self.weights.description, self.model.add
        self._add_embedding()
        kept, keeps_all = 1 << RESIDUAL, description.prediction_head is not None
        if any(isinstance(block, LayerInput) for block in description.blocks):
            add(self._wiring(None, RESIDUAL, EMBEDDING))
            kept |= 1 << EMBEDDING
        if mixer := description.stream_mixer:
            add(native.ExpandStreams(RESIDUAL, mixer.streams))
            kept |= 1 << HYPER
        self._add_layers(description.layers, None if keeps_all else kept, description.image_layers)
        if mixer:
            add(self.structures.of(mixer, output=RESIDUAL))
        if keeps_hidden:
            add(self._wiring(description.final_norm, RESIDUAL, HIDDEN))
        if keeps_all:
            add(native.KeepWanted(1 << RESIDUAL))
        head = self.structures.of(description.head or description.projection)
        norm = self.structures.of(description.final_norm) or native.Norm()
        add(native.Head(head, norm, RESIDUAL, description.logit_scale, description.logit_softcap))
