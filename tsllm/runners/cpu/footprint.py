"""The memory that the native core takes for a description. The sizes follow csrc/, and a test holds them to it."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tsllm.models.blocks import (
    Attention,
    Block,
    DeltaRule,
    Experts,
    Filter,
    HeadMatrices,
    HyperConnection,
    LatentAttention,
    LayerInput,
    Mamba2,
    Matrix,
    Mlp,
    NgramEmbedding,
    ShortConv,
)
from tsllm.models.description import Description
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK, PANEL, kv_block_bytes, round_up
from tsllm.runners.base import Footprint
from tsllm.runners.cpu.head_matrices import added_bytes
from tsllm.runners.cpu.index_cache import index_block_bytes
from tsllm.scheduling.cache_specs import STATE

_STREAMS = 4
_MOST_TILE_ROWS = 16
_MOST_CHUNK_ROWS = 288
_QUERIES_PER_GROUP = 48
_GROUPS_PER_THREAD = 4
_PARTIAL_FLOATS_PER_THREAD = 1 << 17
_SEGMENT = 256  # keys
_INDEX_TILE_ROWS = 8
_SAMPLER_BYTES_PER_LOGIT = 13
_MOST_TASK_SLICES = 8  # of a Mamba-2 state
_MOST_DRAFTING = 32  # sequences in one step, at the highest num_speculative_tokens
_HEAD_INPUT_COPIES = 8  # of a hidden state or an embedding, on their way through a prediction head's projection


@dataclass(frozen=True)
class StepSize:
    """The largest step, and the threads that run it."""

    tokens: int
    logits: int
    sequences: int
    threads: int


def kv_layers(description: Description) -> dict[tuple[str, tuple[int, int, int]], list[int]]:
    """The layers that cache keys, by their cache group and by their heads, KV heads and head size."""
    layers, head = defaultdict(list), description.prediction_head
    for block in (*description.attentions, *(head.attentions if head else ())):
        if block.key:
            layers[block.cache_group, (block.heads, block.kv_heads, block.head_dim)].append(block.cache)
    for latent in (*description.latent_attentions, *(head.latent_attentions if head else ())):
        layers[latent.cache_group, (latent.heads, 1, _latent_width(latent) // 2)].append(latent.cache)
    return {kind: list(dict.fromkeys(numbers)) for kind, numbers in layers.items()}


def footprint(weights: DescribedWeights, kv_format: str, step: StepSize) -> Footprint:
    description = weights.description
    block_bytes = Counter({STATE: 4 * sum(map(_state_floats, description.blocks))})
    for (group, (_, kv_heads, head_dim)), layers in kv_layers(description).items():
        block_bytes[group] += kv_block_bytes(len(layers), kv_heads, head_dim, kv_format)
    for block in description.attentions:
        block_bytes[block.cache_group] += index_block_bytes(block.indexer) if block.indexer else 0
    streams = _STREAMS * _rows(step.tokens, description.hidden)
    streams += _rows(step.tokens, description.streams * (description.hidden + 1)) if description.stream_mixer else 0
    ropes = sum(2 * len(rope.frequencies) for rope in description.ropes) * step.tokens
    logits = step.logits * round_up(description.outputs, PANEL)
    scratch = scratch_bytes(description, step, quantized=bool(weights.quantization))
    working = 4 * (streams + ropes + logits) + scratch + sampler_bytes(description.outputs, step)
    return Footprint(
        weight_bytes=weights.nbytes + sum(added_bytes(each, weights) for each in description.parts(HeadMatrices)),
        working_bytes=working + prediction_head_bytes(description, step),
        groups=description.cache_specs(block_bytes, KV_BLOCK, step.tokens),
        block_size=KV_BLOCK,
        max_positions=weights.max_positions,
    )


def prediction_head_bytes(description: Description, step: StepSize) -> int:
    """A head's streams, inputs and logits. One without a cache has only the rows that it drafts for."""
    if not (head := description.prediction_head):
        return 0
    drafting = min(step.sequences, _MOST_DRAFTING)
    rows, width = step.tokens if head.has_cache else max(drafting, step.logits), head.projection.layout.inputs // 2
    width = description.streams * description.hidden if head.stream_mixer else width
    ropes = sum(2 * len(rope.frequencies) for rope in head.ropes)
    buffers = _rows(rows, *[description.hidden] * _STREAMS, *[width] * _HEAD_INPUT_COPIES, ropes)
    return 4 * (buffers + drafting * round_up(description.vocab, PANEL))


def sampler_bytes(vocab: int, step: StepSize) -> int:
    return min(step.threads, step.logits) * vocab * _SAMPLER_BYTES_PER_LOGIT


def attention_bytes(heads_per_kv: int, head_dim: int, threads: int) -> int:
    """The partial sums of attention, at any length of context."""
    group = max(1, _QUERIES_PER_GROUP // heads_per_kv) * heads_per_kv * (round_up(head_dim, 16) + 16)
    totals = _GROUPS_PER_THREAD * group
    return 4 * threads * (totals + max(totals, _PARTIAL_FLOATS_PER_THREAD))


def scratch_bytes(description: Description, step: StepSize, *, quantized: bool) -> int:
    """An upper bound on the temporary results of the largest block."""
    inputs = 3 * _rows(step.tokens, description.hidden)  # tiled as floats and as integers, and for a router's own norm
    if description.is_encoder and quantized:  # the remainders of each text's first and last rows
        widest = max(matrix.layout.inputs for matrix in description.parts(Matrix))
        inputs += _rows(2 * step.sequences, *[widest, description.hidden] * 3)
    blocks = [*description.blocks, *(description.prediction_head.blocks if description.prediction_head else ())]
    parts: list[Block | HyperConnection] = [*blocks, *description.parts(HyperConnection)]
    return 4 * (inputs + max(_scratch_floats(part, step, quantized) for part in parts))


def _rows(rows: int, *widths: int) -> int:
    """The floats in buffers of these widths, with their padding."""
    return sum((rows + _MOST_TILE_ROWS) * (round_up(width, PANEL) + 16) for width in widths)


def _scratch_floats(block: Block | HyperConnection, step: StepSize, quantized: bool) -> int:
    tokens = step.tokens
    match block:
        case Attention():
            queries, keys = block.heads * block.head_dim, block.kv_heads * block.head_dim
            partials = attention_bytes(block.heads // block.kv_heads, block.head_dim, step.threads) // 4
            return (
                _rows(tokens, *[queries] * (4 if block.gate else 3), keys, keys)
                + partials
                + _sparse_floats(block, step)
            )
        case LatentAttention():
            return _latent_floats(block, step)
        case Mlp():
            return _rows(tokens, block.gate.outputs, 1, 1) + _shared_pairs(step, tokens, block.gate.outputs) * quantized
        case Experts():
            count, size, routes = block.gate.layout.count, block.gate.outputs, tokens * block.router.top_k
            gathered = step.threads * _rows(min(tokens, _MOST_CHUNK_ROWS), block.gate.layout.inputs)
            tiled = _rows(routes + _MOST_TILE_ROWS * min(count, routes), size) + gathered
            return (
                _rows(tokens, count, 2 * count, *[block.gate.layout.inputs] * (3 if block.to_latent else 0))
                + 4 * routes
                + (tiled * 3 // 8 + _shared_pairs(step, count * tokens, size) if quantized else tiled)
            )
        case ShortConv():
            return _rows(tokens, *[block.filter.channels] * 4) + step.sequences * _history_floats(block.filter)
        case DeltaRule():
            channels, values = block.filter.channels, block.value_heads * block.value_dim
            buffers = _rows(tokens, channels, channels, values, values, values, block.value_heads, block.value_heads)
            work = _head_floats(block) + 32 * (round_up(block.key_dim, 16) + round_up(block.value_dim, PANEL))
            return buffers + step.sequences * _history_floats(block.filter) + step.threads * work
        case Mamba2():
            buffers = _rows(tokens, *[block.filter.channels, block.channels, block.heads] * 2)
            work = _MOST_TASK_SLICES * PANEL * block.state_dim
            return buffers + step.sequences * _history_floats(block.filter) + step.threads * work
        case LayerInput():
            return _rows(tokens, *[block.gate.outputs] * 4)
        case HyperConnection():
            return _rows(tokens, *[block.up.outputs] * 4, *[block.down.outputs] * 2, block.streams)
        case NgramEmbedding():
            widths = *[block.ngram_size] * 2, *[block.key.layout.inputs] * 3, *[block.key.outputs] * 2
            return _rows(tokens, *widths, block.value.outputs) + step.sequences * _state_floats(block)


def _sparse_floats(block: Attention, step: StepSize) -> int:
    """What an indexer adds: its keys and queries, its best groups, and a segment of the chosen keys for each thread."""
    if not (indexer := block.indexer):
        return 0
    size, top, width = indexer.head_dim, indexer.top_groups, round_up(block.head_dim, 16) + 16
    queries = round_up(indexer.heads, 4) * round_up(size, 16)
    rows = _rows(step.tokens, 2 * size, 2 * size, queries, queries, 3 * top) + step.sequences * _state_floats(block)
    partials = ((top + 1) * indexer.group_size // _SEGMENT + 1) * block.heads * width
    return rows + step.threads * (6 * _INDEX_TILE_ROWS * top + 2 * _SEGMENT * width + partials)


def _latent_width(block: LatentAttention) -> int:
    """Of a token's row, which takes the room of a key and a value of half that size."""
    return round_up(block.rank, PANEL) + round_up(block.rope_dim, PANEL)


def _latent_floats(block: LatentAttention, step: StepSize) -> int:
    """Only a wave of rows is in the latent's space at once."""
    width, values = _latent_width(block), block.heads * round_up(block.value_dim, PANEL)
    wave = min(step.tokens, _MOST_CHUNK_ROWS, -(-_GROUPS_PER_THREAD * step.threads // block.heads) * _QUERIES_PER_GROUP)
    lowered = [block.query_down.outputs] * 2 if block.query_down else []
    rows = _rows(step.tokens, *lowered, block.query.outputs, block.latent.outputs, values, values)
    packed = (wave * block.heads + min(wave, step.sequences) * _QUERIES_PER_GROUP) * (width + 2)
    own = step.threads * _rows(wave, block.nope_dim, block.rank)
    return rows + _rows(wave, block.heads * width) + packed + own + attention_bytes(1, block.rank, step.threads) // 4


def _shared_pairs(step: StepSize, rows: int, size: int) -> int:
    """Floats of a gate and an up projection that tasks share, in a step with fewer pairs of blocks than threads."""
    if size // (2 * PANEL) >= step.threads:
        return 0
    return min(step.threads * _rows(min(rows, _MOST_CHUNK_ROWS), 4 * PANEL), 2 * _rows(rows, size, size))


def _state_floats(block: Block) -> int:
    if isinstance(block, Mamba2):
        channels = block.groups * round_up(block.channels // block.groups, PANEL)
        return _history_floats(block.filter) + channels * block.state_dim
    if isinstance(block, Attention) and (indexer := block.indexer):  # an unfinished group's keys, cosines and sines
        channels = indexer.head_dim + (2 * len(block.rope.frequencies) if block.rope else 0)
        return (indexer.group_size - 1) * round_up(channels, PANEL)
    if isinstance(block, NgramEmbedding):
        return (block.ngram_size - 1) * PANEL + (block.filter_span - 1) * round_up(block.filter.channels, PANEL)
    if isinstance(block, DeltaRule):
        return _history_floats(block.filter) + block.value_heads * _head_floats(block)
    return max(1, _history_floats(block.filter)) if isinstance(block, ShortConv) else 0


def _history_floats(part: Filter) -> int:
    return (part.width - 1) * round_up(part.channels, PANEL)


def _head_floats(block: DeltaRule) -> int:
    return round_up(block.key_dim, 16) * round_up(block.value_dim, PANEL)
