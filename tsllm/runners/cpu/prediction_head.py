"""Runs a prediction head on the CPU, as a second native model on the caches of the first."""

import copy
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.errors import ModelError
from tsllm.models.blocks import Matrix, Norm
from tsllm.models.prediction_head import Clusters, PredictionHead
from tsllm.models.weights import DescribedWeights
from tsllm.native import structs as native
from tsllm.native.abi import PANEL, round_up
from tsllm.native.objects import KvCache, KvCacheView, PackedWeights
from tsllm.runners.base import RunnerOutput
from tsllm.runners.cpu.block_list import HIDDEN, HYPER, RESIDUAL, BlockList, Place
from tsllm.runners.cpu.execution_plan import ExecutionPlan
from tsllm.runners.cpu.packed_weights import load_packed_weights
from tsllm.runners.cpu.single_ops import Linear
from tsllm.runners.cpu.step import NativeStep
from tsllm.runners.details import given_embeddings, token_details
from tsllm.scheduling.sequence import Span


class CpuPredictionHead:
    """A PredictionRunner. `weights` have the head: they are the model's own, or an assistant's, which this reads."""

    def __init__(self, model: ExecutionPlan, weights: DescribedWeights, max_tokens: int) -> None:
        description, target = weights.description, model.weights.description
        head, lm_head = description.prediction_head, description.head
        assert head and lm_head
        self.has_cache, self._groups, self._hidden = head.has_cache, target.paged_groups, description.hidden
        self._vocab_size, self._embedding_scale = target.vocab, np.float32(target.embedding_scale)
        if head.clusters:
            order = _checked_order(weights, head.clusters)
            weights = _with_rows_in_order(weights, lm_head, order)
        packed = model.packed_weights if weights is model.weights else load_packed_weights(weights, model.runtime)

        self._embedding = Linear(target.embedding, model.packed_weights[target.embedding])
        self._embedding_norm = _norm(head.embedding_norm, weights)
        self._hidden_norm = _norm(head.hidden_norm, weights, description.streams)
        self._streams, spread = description.streams, head.stream_projection
        self._stream_projection = spread and Linear(spread, packed[spread])
        self._projection = Linear(head.projection, packed[head.projection])
        self._back_projection = head.back_projection and Linear(head.back_projection, packed[head.back_projection])
        self._clusters = head.clusters and _ClusteredHead(head.clusters, lm_head, order, packed)
        self._plan = _HeadPlan(model, weights, head, packed, max_tokens)
        self._out = np.empty((0, round_up(self._plan.outputs, PANEL)), np.float32)

    def run(self, spans: list[Span], hidden_states: np.ndarray) -> RunnerOutput:
        count = sum(span.num_logits for span in spans)
        if count > len(self._out):
            self._out = np.empty((count, self._out.shape[1]), np.float32)
        # A row lies in the cache where its hidden state's token does. In all else it is the token after that.
        later = [span._replace(position=span.position + 1) for span in spans]
        inputs, details = self._inputs(later, hidden_states), token_details(later)
        details["horizon"] = np.concatenate([span.position + np.arange(len(span.tokens)) for span in spans])
        details["embedding"] = inputs.ctypes.data + inputs.strides[0] * np.arange(len(inputs))
        blank = [
            Span(span.sequence, span.position, array("i", [0]) * len(span.tokens), span.num_logits) for span in spans
        ]
        step = NativeStep(blank, self._groups, self._out.ctypes.data, len(self._out))
        step.fields.details, step.fields.embedding_parts = details.ctypes.data, self._streams
        self._plan.model.forward(step.fields)

        states = self._plan.read_hidden(count)
        logits = self._clusters.logits(states) if self._clusters else self._out[:count, : self._vocab_size]
        return RunnerOutput(logits, self._back_projection.multiply(states) if self._back_projection else states)

    def _inputs(self, spans: list[Span], hidden_states: np.ndarray) -> np.ndarray:
        embeddings = self._embedding.rows(np.concatenate([span.tokens for span in spans]))
        embeddings *= self._embedding_scale
        for rows, given in given_embeddings(spans):
            embeddings[rows] = given[:, 0]
        if self._stream_projection:
            streams = self._stream_projection.multiply(self._hidden_norm(hidden_states).reshape(-1, self._hidden))
            shared = self._projection.multiply(self._embedding_norm(embeddings))[:, None]
            return np.asarray(streams.reshape(len(shared), self._streams, -1) + shared).reshape(len(shared), -1)
        return self._projection.multiply(
            np.hstack([self._embedding_norm(embeddings), self._hidden_norm(hidden_states)])
        )


class _HeadPlan(BlockList):
    """The head's layers, from rows that are all given. With clusters, it stops short of the LM head."""

    def __init__(
        self,
        model: ExecutionPlan,
        weights: DescribedWeights,
        head: PredictionHead,
        packed: dict[Matrix, PackedWeights],
        max_tokens: int,
    ) -> None:
        description, places = weights.description, dict(model.places)
        if not head.has_cache:
            for number, heads in {block.cache: block.heads for block in head.attentions}.items():
                cache, layer, group = model.places[number]
                assert isinstance(cache, KvCache)
                places[number] = Place(KvCacheView(cache, heads), layer, group)
        super().__init__(weights, model.runtime, packed, places, head.ropes)
        self.outputs = description.hidden if head.clusters else description.vocab
        self._no_table = PackedWeights(model.runtime, "float32", 1, 1, description.hidden)
        widths = {"hidden": description.hidden, "vocab": 1, "outputs": self.outputs}
        self._start(widths | {"max_rows": max_tokens}, has_given_positions=True)

        self.model.add(native.Embed(self._no_table.handle, RESIDUAL, 1.0))
        if mixer := head.stream_mixer:
            self.model.add(native.ExpandStreams(RESIDUAL, mixer.streams))
        self._add_layers(head.layers, kept_streams=1 << RESIDUAL | 1 << HYPER)
        if mixer:
            self.model.add(self.structures.of(mixer, output=RESIDUAL))
        self.model.add(self._wiring(head.final_norm, RESIDUAL, HIDDEN))
        lm_head = None if head.clusters else self.structures.of(description.head)
        self.model.add(native.Head(lm_head, native.Norm(), HIDDEN, description.logit_scale, description.logit_softcap))


class _ClusteredHead:
    """An LM head that reads only the likeliest clusters of tokens. The other tokens cannot be drafted."""

    def __init__(
        self, clusters: Clusters, lm_head: Matrix, order: np.ndarray, packed: Mapping[Matrix, PackedWeights]
    ) -> None:
        self._centroids = Linear(clusters.centroids, packed[clusters.centroids])
        self._lm_head, self._top_k = Linear(lm_head, packed[lm_head]), clusters.top_k
        self._tokens = order.reshape(clusters.centroids.outputs, -1)

    def logits(self, states: np.ndarray) -> np.ndarray:
        chosen = np.argpartition(-self._centroids.multiply(states), self._top_k - 1)[:, : self._top_k].ravel()
        pairs = np.argsort(chosen)  # of a row and a cluster
        rows, clusters = pairs // self._top_k, chosen[pairs]
        logits = np.full((len(states), self._tokens.size), -np.inf, np.float32)
        logits[rows[:, None], self._tokens[clusters]] = self._lm_head.multiply(states[rows], clusters)
        return logits


def _norm(norm: Norm | None, weights: DescribedWeights, streams: int = 1) -> Callable[[np.ndarray], np.ndarray]:
    """Of several residual streams, each by itself."""
    if not norm:
        return lambda x: x
    weight, eps = weights.floats(norm.weight), np.float32(norm.eps)

    def apply(x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # a row that is not finite drafts no token
            runs = x.reshape(-1, len(weight) // streams)
            sizes = np.sqrt(np.einsum("ij,ij->i", runs, runs) / runs.shape[1] + eps)
            scaled: np.ndarray = (runs / sizes[:, None]).reshape(x.shape)
            scaled *= weight
            return scaled

    return apply


def _checked_order(weights: DescribedWeights, clusters: Clusters) -> np.ndarray:
    order = weights.floats(clusters.order)
    if not np.array_equal(np.sort(order), np.arange(len(order))):
        raise ModelError("The assistant's token_ordering does not have each token once. Download it again.")
    return order.astype(np.int64)


def _with_rows_in_order(weights: DescribedWeights, matrix: Matrix, order: np.ndarray) -> DescribedWeights:
    def ordered(tensor: Tensor) -> Tensor:
        rows = tensor.read()
        return Tensor(tensor.dtype, tensor.shape, lambda start, stop: rows[order[start:stop]])

    weight, changed = weights.slot(matrix.weight).weight, copy.copy(weights)
    scales = ordered(weight.scales) if weight.scales else None
    changed.replace_weights([replace(weight, tensor=ordered(weight.tensor), scales=scales)])
    return changed
