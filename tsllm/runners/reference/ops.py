"""What each kind of block computes. Inputs and results are [tokens, width]."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from tsllm.models.blocks import (
    Activation,
    Attention,
    Block,
    DeltaRule,
    Experts,
    Filter,
    Indexer,
    LatentAttention,
    LayerInput,
    Mamba2,
    Mlp,
    NgramEmbedding,
    Residual,
    Router,
    ShortConv,
)
from tsllm.models.rope import Rope
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.details import token_details
from tsllm.runners.reference.hyper_connections import injection, mixed_streams
from tsllm.runners.reference.indexer import group_keys, group_scores, index_queries, passed_over
from tsllm.runners.reference.latent_attention import LatentStep
from tsllm.runners.reference.mamba2 import mamba2
from tsllm.runners.reference.ngrams import ngram_embedding
from tsllm.runners.reference.tensors import Tensors
from tsllm.scheduling.sequence import Span


@dataclass(frozen=True)
class ReferenceStep:
    """The spans of a step, with their tokens end to end."""

    spans: list[Span]
    tokens: torch.Tensor
    embeddings: torch.Tensor

    @property
    def positions(self) -> torch.Tensor:
        return torch.cat([span.position + torch.arange(len(span.tokens)) for span in self.spans])

    @functools.cached_property
    def details(self) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(token_details(self.spans)[name].copy()) for name in ("axes", "horizon")}

    def split(self, rows: torch.Tensor) -> Iterator[tuple[Span, torch.Tensor]]:
        return zip(self.spans, rows.split([len(span.tokens) for span in self.spans]), strict=True)


class Blocks:
    """Runs blocks, and holds what they remember in the places that the scheduler names."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._linear = tensors, tensors.linear
        # By layer or indexer, then by block and offset.
        self._kv: dict[int | Indexer, dict[tuple[int, int], torch.Tensor]] = defaultdict(dict)
        self._states: dict[tuple[Hashable, int], torch.Tensor] = {}  # by owner and slot
        self._mamba_states: dict[Mamba2, dict[int, torch.Tensor]] = defaultdict(dict)

    def add(self, residual: Residual, x: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        """The residual stream after one more residual."""
        if connection := residual.hyper_connection:
            mixed = mixed_streams(self._tensors, connection, x)
            out = torch.stack([self.run(each.block, mixed, mixed, step) for each in residual.branches]).sum(0)
            return x + injection(self._tensors, connection, x, out)
        norm = self._tensors.norm
        outs = [norm(each.post_norm, self.run(each.block, norm(each.norm, x), x, step)) for each in residual.branches]
        total = x + residual.scale * norm(residual.post_norm, torch.stack(outs).sum(0))
        return self._tensors.layer_norm(residual.sum_norm, total)

    def keep_caches(self, layers: set[int]) -> None:
        """Forget the keys and values of all other layers."""
        for layer in self._kv.keys() - layers:
            del self._kv[layer]

    def run(self, block: Block, x: torch.Tensor, residual: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        """`x` is the residual stream after the branch's norm."""
        match block:
            case Attention():
                return self._attention(block, x, step)
            case LatentAttention():
                return self.latent(block, step).run(x, step.spans, self._kv[block.cache])
            case Mlp():
                out = self._gated(block, x)
                return out * self._linear(block.output_gate, x).sigmoid() if block.output_gate else out
            case Experts():
                return self._experts(block, x, residual)
            case ShortConv():
                filtered = self._filter(
                    block.filter, self._linear(block.in_gate, x) * self._linear(block.value, x), step
                )
                return self._linear(block.out, self._linear(block.out_gate, x) * filtered)
            case DeltaRule():
                return self._delta_rule(block, x, step)
            case Mamba2():
                filtered = self._filter(block.filter, self._linear(block.xbc, x), step)
                rows = step.split(torch.arange(len(x)))
                return mamba2(block, self._tensors, x, filtered, rows, self._mamba_states[block])
            case LayerInput():
                return self._layer_input(block, x, step)
            case NgramEmbedding():
                windows = functools.partial(self._windows, block, step)
                return ngram_embedding(self._tensors, block, x, step.tokens, windows)

    def keys(self, block: Attention, projected: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        """[tokens, heads, size], as they are cached."""
        return _rotated(block.rope, _heads(block, self._tensors.norm(block.key_norm, projected)), step)

    def queries(self, block: Attention, projected: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        """[tokens, heads, size], as they meet the keys."""
        queries = _rotated(block.rope, _heads(block, self._tensors.norm(block.query_norm, projected)), step)
        growth = 1 + block.growth * torch.log1p((step.positions // block.growth_period).float())
        return queries * growth[:, None, None]

    def latent(self, block: LatentAttention, step: ReferenceStep) -> LatentStep:
        return LatentStep(block, self._tensors, lambda heads: _rotated(block.rope, heads, step), step.positions)

    def router_logits(self, router: Router, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self._linear(router.projection, self._tensors.norm(router.norm, residual) if router.norm else x)

    def ranks(self, router: Router, logits: torch.Tensor) -> torch.Tensor:
        """What the experts are chosen by."""
        scores = _scores(router, logits)
        return scores + self._tensors.vector(router.choice_bias) if router.choice_bias else scores

    def choose(self, router: Router, ranks: torch.Tensor) -> torch.Tensor:
        """Each token's top_k experts."""
        if router.top_groups < router.groups:
            grouped = ranks.unflatten(-1, (router.groups, -1))
            best = grouped.topk(router.group_best).values.sum(-1).topk(router.top_groups).indices
            closed = F.one_hot(best, router.groups).sum(1) == 0
            ranks = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        return ranks.topk(router.top_k).indices

    def _attention(self, block: Attention, x: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        norm, positions, cache = self._tensors.norm, step.positions, self._kv[block.cache]

        def places(span: Span, wanted: range) -> list[tuple[int, int]]:
            table = span.sequence.block_tables[block.cache_group]
            return [(table[position // KV_BLOCK], position % KV_BLOCK) for position in wanted]

        if block.key:
            keys = self.keys(block, self._linear(block.key, x), step)
            values = _heads(block, norm(block.value_norm, self._linear(block.value or block.key, x)))
            for span, rows in step.split(torch.stack([keys, values], 1)):
                cache.update(zip(places(span, range(span.position, span.position + len(rows))), rows, strict=True))

        queries, attended = self.queries(block, self._linear(block.query, x), step), []
        horizons = step.details["horizon"] if block.looks_ahead else positions
        unchosen = self._unchosen(block, block.indexer, x, step) if block.indexer else None
        for span, rows in step.split(torch.arange(len(x))):
            own = queries[rows] * block.scale
            seen = range(max(0, span.position + 1 - block.window) if block.window else 0, span.position + len(own))
            cached = torch.stack([cache[place] for place in places(span, seen)])
            keys, values = cached.repeat_interleave(block.heads // block.kv_heads, 2).unbind(1)
            ages = positions[rows, None] - torch.tensor(seen)
            hidden = (horizons[rows, None] < torch.tensor(seen)) | (ages >= (block.window or torch.inf))
            hidden |= next(unchosen) if unchosen else False
            scores = torch.einsum("qhd,khd->hqk", own, keys)
            if bias := block.position_bias:
                table = self._tensors.vector(bias.table).view(-1, block.heads)
                scores += table[torch.tensor(bias.buckets)[len(bias.buckets) // 2 - ages]].permute(2, 0, 1)
            weights = self._attention_weights(block, scores, hidden | (ages.abs() > (block.radius or torch.inf)))
            attended.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        out = torch.cat(attended)
        if block.gate:
            out = out * self._linear(block.gate, x).sigmoid().repeat_interleave(out.shape[1] // block.gate.outputs, 1)
        return self._linear(block.out, out)

    def index_queries(self, block: Attention, x: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        assert block.indexer
        return index_queries(self._tensors, block.indexer, x, lambda heads: _rotated(block.rope, heads, step))

    def group_keys(self, block: Attention, keys: torch.Tensor, span: Span, step: ReferenceStep) -> torch.Tensor:
        """`keys` are the indexer's projection of the span's sequence, from its first token on."""
        assert block.indexer
        whole = replace(step, spans=[Span(span.sequence, 0, array("i", [0]) * len(keys), 0)])
        return group_keys(self._tensors, block.indexer, keys, lambda heads: _rotated(block.rope, heads, whole))

    def _unchosen(
        self, block: Attention, indexer: Indexer, x: torch.Tensor, step: ReferenceStep
    ) -> Iterator[torch.Tensor]:
        """For each span, [tokens, keys so far]: those that the indexer hides."""
        cache, places, positions = self._kv[indexer], [], step.positions
        for span, keys in step.split(self._linear(indexer.key, x)):
            table = span.sequence.block_tables[block.cache_group]
            places.append([(table[at // KV_BLOCK], at % KV_BLOCK) for at in range(span.position + len(keys))])
            cache.update(zip(places[-1][span.position :], keys, strict=True))
        queries = self.index_queries(block, x, step)
        for (span, rows), own in zip(step.split(torch.arange(len(x))), places, strict=True):
            keys = self.group_keys(block, torch.stack([cache[place] for place in own]), span, step)
            yield passed_over(indexer, group_scores(queries[rows], keys), positions[rows], len(own))

    def _attention_weights(self, block: Attention, scores: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        if block.softcap:
            scores = block.softcap * torch.tanh(scores / block.softcap)
        scores = scores.masked_fill(hidden, -torch.inf)
        if not block.sinks:
            return scores.softmax(-1)
        sinks = self._tensors.vector(block.sinks)[:, None, None].expand(-1, len(hidden), 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]

    def _gated(self, block: Mlp | Experts, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        up = self._linear(block.up, x, expert) if block.up else torch.ones(1)
        inner = _activated(block.activation, self._linear(block.gate, x, expert), up)
        return self._linear(block.down, inner, expert)

    def _experts(self, block: Experts, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        chosen, weights = self._route(block.router, self.router_logits(block.router, x, residual))
        x = self._linear(block.to_latent, x) if block.to_latent else x
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            out[rows] += weights[rows, ranks, None] * self._gated(block, x[rows], expert)
        return self._linear(block.from_latent, out) if block.from_latent else out

    def _route(self, router: Router, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = self.choose(router, self.ranks(router, logits))
        weights = _scores(router, logits).gather(1, chosen)
        if router.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self._tensors.vector(router.expert_scale)[chosen]

    def _filter(self, part: Filter, x: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        taps = self._tensors.vector(part.taps).view(-1, part.width)
        out = torch.cat([(each * taps).sum(-1) for each in self._windows(part, step, "filter", x, part.width)])
        return out + (self._tensors.vector(part.bias) if part.bias else 0)

    def _windows(
        self, owner: Hashable, step: ReferenceStep, name: str, x: torch.Tensor, width: int
    ) -> Iterator[torch.Tensor]:
        """For each span, [tokens, channels, width]: each row and those before it, oldest first, or zeros for none."""
        key, kept = (owner, name), width - 1
        for span, rows in step.split(x):
            history = self._states[key, span.state] if span.state >= 0 else x.new_zeros(kept, x.shape[1])
            inputs = torch.cat([history, rows])
            for count, slot in span.stores:
                self._states[key, slot] = inputs[count : count + kept].clone()
            yield inputs.unfold(0, width, 1)

    def _delta_rule(self, block: DeltaRule, x: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        vector, key_width = self._tensors.vector, block.key_heads * block.key_dim
        mixed = F.silu(self._filter(block.filter, self._linear(block.qkv, x), step))

        def unit_heads(rows: torch.Tensor) -> torch.Tensor:
            heads = rows.unflatten(-1, (block.key_heads, -1)).repeat_interleave(block.value_heads // block.key_heads, 1)
            return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)

        queries = unit_heads(mixed[:, :key_width]) * block.key_dim**-0.5
        keys = unit_heads(mixed[:, key_width : 2 * key_width])
        values = mixed[:, 2 * key_width :].unflatten(-1, (block.value_heads, -1))
        rates = vector(block.log_rate).exp() * F.softplus(self._linear(block.decay, x) + vector(block.decay_bias))
        decays, strengths = torch.exp(-rates), self._linear(block.strength, x).sigmoid()

        out, empty = torch.empty_like(values), x.new_zeros(block.value_heads, block.key_dim, block.value_dim)
        for span, rows in step.split(torch.arange(len(x))):
            state = self._states[block, span.state] if span.state >= 0 else empty
            self._states |= {(block, slot): state for count, slot in span.stores if count == 0}
            for done, row in enumerate(rows.tolist(), 1):
                state = state * decays[row, :, None, None]
                change = (values[row] - torch.einsum("hk,hkv->hv", keys[row], state)) * strengths[row, :, None]
                state = state + torch.einsum("hk,hv->hkv", keys[row], change)
                out[row] = torch.einsum("hk,hkv->hv", queries[row], state)
                self._states |= {(block, slot): state for count, slot in span.stores if count == done}
        gate = (torch.sigmoid if block.sigmoid_gate else F.silu)(self._linear(block.gate, x))
        return self._linear(block.out, self._tensors.norm(block.out_norm, out.flatten(1)) * gate)

    def _layer_input(self, block: LayerInput, x: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
        context = self._linear(block.context, step.embeddings) * block.context_scale
        own = self._tensors.norm(block.context_norm, context)
        if block.table:
            looked_up = self._tensors.look_up(block.table, step.tokens)
            own = own + looked_up.narrow(1, block.first_column, block.gate.outputs) * block.table_scale
        return self._linear(block.out, _activated(block.activation, self._linear(block.gate, x), own * block.mix_scale))


def _heads(block: Attention, rows: torch.Tensor) -> torch.Tensor:
    return rows.unflatten(-1, (-1, block.head_dim))


def _scores(router: Router, logits: torch.Tensor) -> torch.Tensor:
    return logits.sigmoid() if router.sigmoid else logits.softmax(-1)


def _activated(f: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate, up = gate.clamp(max=f.limit), up.clamp(-f.limit, f.limit)
    if f.squared_relu:
        return gate.relu().square() * (up + f.up_offset)
    activated = F.gelu(gate) if f.exact_gelu else gate * torch.sigmoid(gate * (f.linear + f.cubic * gate * gate))
    return activated * (up + f.up_offset)


def _rotated(rope: Rope | None, heads: torch.Tensor, step: ReferenceStep) -> torch.Tensor:
    if rope is None:
        return heads
    positions = step.details["axes"][:, rope.axes] if rope.axes else step.positions[:, None]
    angles = (positions * torch.tensor(rope.frequencies))[:, None]
    cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
    low, high = slice(len(rope.frequencies)), slice(rope.distance, rope.distance + len(rope.frequencies))
    out = heads.clone()
    out[..., low] = heads[..., low] * cos - heads[..., high] * sin
    out[..., high] = heads[..., high] * cos + heads[..., low] * sin
    return out
