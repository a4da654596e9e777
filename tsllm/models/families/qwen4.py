"""Qwen4: Qwen3.5's blocks between hyper-connections, with sparse attention, and beside experts n-gram embeddings."""

from dataclasses import replace
from functools import partial

from tsllm.checkpoints.parameters import Parameter, Precision
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Block, Branch, Experts, HyperConnection, Indexer, Layer, NgramEmbedding, Residual
from tsllm.models.builder import FULL, Builder, Family
from tsllm.models.config import checked_size
from tsllm.models.description import Description
from tsllm.models.families.qwen3_5 import delta_rule, gated_attention, routed_and_shared
from tsllm.models.ngrams import table_rows
from tsllm.models.prediction_head import PredictionHead
from tsllm.models.rope import Rope

_LINEAR = "linear_attention"


def qwen4(b: Builder, *, routed: bool) -> Description:
    c = b.config
    c.ignore("seed", "split_ngram_parts")  # the checkpoint has the hashes' constants, and its shards are counted
    c.ignore("mtp", "mtp_layer_types", "mtp_num_hidden_layers", "num_mtp_layers")
    c.require("hidden_act", "silu")
    c.require("output_gate_type", "silu", "sigmoid")
    b.norm_offset = 1
    streams, interval = c.size("hc_count", least=2, most=64), c.size("full_attention_interval", 4)
    kinds = b.layer_types(lambda i: _LINEAR if (i + 1) % interval else FULL, (FULL, "indexed_attention", _LINEAR))
    numbers = (c.get("ple_layer_ids") or ()) if routed else ()
    with_ngrams = sorted({checked_size("ple_layer_ids", number, most=b.num_layers) - 1 for number in numbers})
    rope, layers = b.rope(partial=True), []
    for i, kind in enumerate(kinds):
        name = f"layers.{i}"
        mixer: Block
        if kind == _LINEAR:
            mixer = replace(delta_rule(b, f"{name}.linear_attn"), sigmoid_gate=c.get("output_gate_type") == "sigmoid")
        else:
            mixer = replace(gated_attention(b, i, rope), indexer=_indexer(b, f"{name}.self_attn", 2 * rope.distance))
        ngrams = [_ngrams(b, f"{name}.ple", with_ngrams.index(i), streams)] if i in with_ngrams else []
        layers.append(Layer((*(Residual((Branch(each),)) for each in ngrams), *_residuals(b, name, mixer, routed))))
    head = None if c.flag("mtp_use_dedicated_embeddings") else _prediction_head(b.under("mtp."), rope, routed)
    description = b.description(layers, prediction_head=head, spare_tensors=("mtp.",))
    return replace(description, final_norm=None, stream_mixer=_stream_mixer(b))


def _residuals(b: Builder, name: str, mixer: Block, routed: bool) -> tuple[Residual, ...]:
    feed_forward = _experts(b, f"{name}.mlp") if routed else [b.mlp(f"{name}.mlp")]
    return tuple(
        Residual(tuple(map(Branch, blocks)), hyper_connection=_connection(b, f"{name}.{own}_hyper_connection"))
        for own, blocks in (("attn", [mixer]), ("mlp", feed_forward))
    )


def _prediction_head(b: Builder, rope: Rope, routed: bool) -> PredictionHead:
    """It attends to all keys, since a head has no recurrent state for an indexer. That changes only draft tokens."""
    attention, mixer = replace(gated_attention(b, 0, rope), cache=b.num_layers), _stream_mixer(b)
    return PredictionHead(
        projection=b.linear("fc_embedding", b.hidden, b.hidden, precision=Precision.INT8),
        layers=(Layer(_residuals(b, "layers.0", attention, routed)),),
        final_norm=None,
        embedding_norm=b.norm("pre_fc_norm_embedding"),
        hidden_norm=b.norm("pre_fc_norm_hidden", mixer.streams * b.hidden),
        stream_projection=b.linear("fc_hidden", b.hidden, b.hidden, precision=Precision.INT8),
        stream_mixer=mixer,
    )


def _stream_mixer(b: Builder) -> HyperConnection:
    return replace(_connection(b, "hyper_connection_mixer"), inject=None)


def _experts(b: Builder, name: str) -> list[Block]:
    routed, shared = routed_and_shared(b, name)
    assert isinstance(routed, Experts)
    return [replace(routed, router=replace(routed.router, normalize=b.config.flag("norm_topk_prob"))), shared]


def _connection(b: Builder, name: str) -> HyperConnection:
    streams, rank = b.config.size("hc_count"), b.config.size("hc_lowrank")
    width = streams * b.hidden
    return HyperConnection(
        streams=streams,
        norm=b.norm(f"{name}.hc_norm", width),
        down=b.linear(f"{name}.input_mix_weight_down", rank, width, precision=Precision.INT8),
        up=b.linear(f"{name}.input_mix_weight_up", width, rank, precision=Precision.INT8),
        inject=b.linear(f"{name}.block_inject_weight", streams, width, precision=Precision.INT8),
    )


def _indexer(b: Builder, attention: str, rotated: int) -> Indexer:
    c, name = b.config, f"{attention}.indexer"
    c.require("indexer_kv_heads", 1)
    c.require("indexer_compress_ratio", 2, 4, 8, 16)  # so that a group lies within a block of the cache
    heads, size = c.size("indexer_n_heads", most=128), c.size("indexer_head_dim", least=rotated, most=1024)
    budget, group = c.size("indexer_budget", most=1 << 16), c.size("indexer_compress_ratio")
    if budget % group:
        raise ValueError(f"an indexer_budget of {budget} is not whole groups of {group}")
    fused = b.linear(f"{name}.index_qk_proj", (heads + 1) * size, b.hidden, precision=Precision.INT8)
    query, key = fused.split(heads * size, size)
    norms = b.norm(f"{name}.q_layernorm", size), b.norm(f"{name}.k_layernorm", size)
    return Indexer(heads, size, query, key, *norms, group_size=group, top_groups=budget // group)


def _ngrams(b: Builder, name: str, number: int, streams: int) -> NgramEmbedding:
    c, own, width = b.config, f"{name}.ple_embedding", streams * b.hidden
    longest, size = c.size("ngram_size", least=2, most=16), c.size("ple_embed_dim", b.hidden)
    heads = (longest - 1) * c.size("heads_per_ngram", most=64)
    if size % heads:
        raise ValueError(f"a ple_embed_dim of {size} is not {heads} whole heads")
    if (c.size("ple_conv_kernel_size") - 1) * longest >= 64:
        raise UnsuitedError("its ple_conv_kernel_size and ngram_size make a convolution over more than 64 tokens")
    least, multiple = (c.size(key, most=1 << 30) for key in ("ngram_vocab_size_base", _DIVISOR))
    rows = table_rows(least, range(number * heads, (number + 1) * heads), multiple)
    eos = c.get("eos_token_id")
    return NgramEmbedding(
        ngram_size=longest,
        boundary=checked_size("eos_token_id", eos[0] if eos and isinstance(eos, list) else eos, least=0),
        multipliers=Parameter(f"{b.prefix}{own}.layer_multipliers", (longest,), floats_only=False),
        head_sizes=Parameter(f"{b.prefix}{own}.ngram_heads_vocab_sizes", (heads,), floats_only=False),
        head_offsets=Parameter(f"{b.prefix}{own}.ngram_heads_offsets", (heads,), floats_only=False),
        table=b.linear(f"{own}.ngram_embedding", rows, size // heads, precision=Precision.INT8),
        key=b.linear(f"{name}.key_proj", width, size),
        value=b.linear(f"{name}.value_proj", b.hidden, size),
        key_norm=b.norm(f"{name}.norm_key", width),
        query_norm=b.norm(f"{name}.norm_query", width),
        filter_norm=b.norm(f"{name}.norm_conv", width),
        filter=b.filter(f"{name}.conv1d", width, "ple_conv_kernel_size"),
        dilation=longest,
    )


_DIVISOR = "make_ngram_vocab_size_divisible_by"
_SHARED = {"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 2, "hc_count": 4}
_SHARED |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_SHARED |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "hc_lowrank": 320}
_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_DENSE = _SHARED | _INDEXER | {"indexer_n_heads": 16, "intermediate_size": 12288}
_ROUTED = _SHARED | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
_ROUTED |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "ple_conv_kernel_size": 4}
_ROUTED |= {"ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, _DIVISOR: 128}

FAMILIES = {
    "qwen4_text": Family("Qwen4ForCausalLM", partial(qwen4, routed=False), _DENSE),
    "qwen4_moe_text": Family("Qwen4MoeForCausalLM", partial(qwen4, routed=True), _ROUTED | _INDEXER),
    "qwen4_exp_text": Family("Qwen4ExpForCausalLM", partial(qwen4, routed=True), _ROUTED),
}
