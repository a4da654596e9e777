"""EmbeddingGemma, which is Gemma 3 with attention that goes both ways, and its successor on Gemma 4's layers."""

from dataclasses import replace
from typing import Any

from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Attention, Branch, Layer, LayerInput, Norm, Residual, Rows, Vector
from tsllm.models.builder import FULL, SLIDING
from tsllm.models.config import MAX_POSITIONS
from tsllm.models.description import Description
from tsllm.models.encoders.builder import Encoder, EncoderBuilder
from tsllm.models.families import gemma3, gemma4
from tsllm.models.rope import read_rope

_ROPES = {SLIDING: {"rope_theta": 1e4}, FULL: {"rope_theta": 1e6}}


def embedding_gemma(b: EncoderBuilder) -> Description:
    """Its sliding_window counts both sides."""
    for key in ("kv_sharing_modes", "per_layer_config"):  # transformers' KV cache reads them
        b.config.require(key, {}, [])
    radius = b.config.size("sliding_window", least=2, most=MAX_POSITIONS) // 2
    scorer = (b.dense("score", bias=False),) if b.scores else ()
    return _both_ways(gemma3.decoder(b), radius, scorer=scorer, scorer_pooling="lasttoken")


def embedding_gemma2(b: EncoderBuilder) -> Description:
    """Its text model. A projection follows the final norm, and its sliding_window counts one side."""
    if b.scores:
        raise UnsuitedError("it has no sequence classifier")
    c, pattern = b.config, b.config.size("sliding_window_pattern", 6)
    kinds = [*b.layer_types(lambda index: SLIDING if (index + 1) % pattern else FULL)[:-1], FULL]
    shapes = gemma4.head_shapes(b, kinds, c.size("num_global_key_value_heads", 1))
    decoder = b.description(
        (_layer(b, index, kind, shape) for index, (kind, shape) in enumerate(zip(kinds, shapes, strict=True))),
        embedding_scale=b.hidden**0.5,
        projection=b.linear("embedding_projection", c.size("embedding_dim"), b.hidden),
    )
    return _both_ways(decoder, c.size("sliding_window", most=MAX_POSITIONS - 1))


def _both_ways(decoder: Description, radius: int, **fields: Any) -> Description:
    """No keys or values outlive a step, so the layers whose heads have one shape share a layer of the KV cache."""
    shapes = list(dict.fromkeys((block.kv_heads, block.head_dim) for block in decoder.attentions))

    def change(block: Attention) -> Attention:
        cache = shapes.index((block.kv_heads, block.head_dim))
        return replace(block, cache=cache, looks_ahead=True, window=0, radius=radius if block.window else 0)

    fields |= {"head": None, "logit_softcap": 0.0, "is_encoder": True, "longest_run": decoder.max_positions}
    return replace(decoder.with_attention(change), **fields)


def _layer(b: EncoderBuilder, index: int, kind: str, shape: tuple[int, int]) -> Layer:
    c, name, head_dim = b.config, f"layers.{index}", shape[1]
    rope, bias = (
        read_rope((c.get("rope_parameters") or _ROPES)[kind], head_dim, b.max_positions),
        c.flag("attention_bias"),
    )
    attention = b.attention(index, rope, bias=bias, out_bias=bias, head_norms=True, shape=shape, scale=1.0)
    attention = replace(attention, value_norm=Norm(Vector(head_dim, offset=1), b.eps), window=int(kind == SLIDING))
    mlp = b.mlp(f"{name}.mlp", activation=b.activation("hidden_activation"))
    residuals = (
        gemma3.between_norms(b, attention, f"{name}.input_layernorm", f"{name}.post_attention_layernorm"),
        gemma3.between_norms(b, mlp, f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm"),
        Residual((Branch(_layer_input(b, index)),), b.norm(f"{name}.ple_block.post_per_layer_input_norm")),
    )
    return Layer(residuals, b.vector(f"{name}.layer_scalar", 1))


def _layer_input(b: EncoderBuilder, index: int) -> LayerInput:
    name, size = f"layers.{index}.ple_block", b.config.size("hidden_size_per_layer_input")
    context = b.linear("ple.per_layer_model_projection", b.num_layers * size, b.hidden)
    return LayerInput(
        gate=b.linear(f"{name}.per_layer_input_gate", size, b.hidden),
        out=b.linear(f"{name}.per_layer_projection", b.hidden, size),
        activation=b.activation("hidden_activation"),
        context=replace(context, rows=Rows(index * size, size, context.outputs)),
        context_scale=b.hidden**-0.5,
        context_norm=b.norm("ple.per_layer_projection_norm", size),
        table=None,
        first_column=0,
        table_scale=0.0,
        mix_scale=1.0,
    )


_FIRST = gemma3.FAMILIES["gemma3_text"].defaults
_SECOND = gemma3.DEFAULTS | {"vocab_size": 262144, "hidden_size": 512, "intermediate_size": 2048}
_SECOND |= {"num_hidden_layers": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 512}
_SECOND |= {"max_position_embeddings": 262144, "hidden_size_per_layer_input": 512, "embedding_dim": 768}
ENCODERS = {
    "gemma3_text": Encoder("model.", embedding_gemma, _FIRST, switch="use_bidirectional_attention"),
    "embedding_gemma2_text": Encoder("", embedding_gemma2, _SECOND),
    "embedding_gemma2": Encoder("language_model.", embedding_gemma2, _SECOND, section="text_config"),
}
