"""The pieces that most families share, from which each family's file puts its description together."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.checkpoints.parameters import Layout, Parameter, Precision
from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import (
    GELU_TANH,
    SILU,
    Activation,
    Attention,
    Block,
    Branch,
    Experts,
    Filter,
    Layer,
    Matrix,
    Mlp,
    Norm,
    Residual,
    Router,
    Vector,
)
from tsllm.models.config import MAX_POSITIONS, Config
from tsllm.models.description import Description
from tsllm.models.prediction_head import PredictionHead
from tsllm.models.rope import Rope, read_rope, rope_options

FULL, SLIDING = "full_attention", "sliding_attention"
MAX_EXPERTS = 4096
MAX_HEAD_SIZE = 1 << 14

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


@dataclass(frozen=True)
class Family:
    """One model_type."""

    architecture: str | None  # its class in transformers; None for a decoder that is only ever part of a larger model
    describe: Callable[["Builder"], Description]
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    # Keys that transformers never reads and the publisher's code or vLLM does, with the values at which all agree.
    assumes: Mapping[str, tuple[object, ...]] = field(default_factory=dict)


class Builder:
    """Makes blocks with transformers' usual tensor names. Names are relative to the decoder: "layers.3.mlp"."""

    def __init__(self, config: Config, prefix: str) -> None:
        self.config, self.prefix = config, prefix
        self.num_layers = config.size("num_hidden_layers", most=MAX_LAYERS)
        self.hidden = config.size("hidden_size")
        self.vocab = config.size("vocab_size")
        self.heads = config.size("num_attention_heads", most=MAX_HEAD_SIZE)
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_dim = config.size("head_dim", self.hidden // self.heads, most=MAX_HEAD_SIZE)
        self.max_positions = config.size("max_position_embeddings", most=MAX_POSITIONS)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.norm_offset = 0.0  # 1 where a norm's weight is stored less one

    def under(self, prefix: str) -> "Builder":
        """For tensors that lie outside the decoder."""
        other = copy.copy(self)
        other.prefix = prefix
        return other

    # What config.json says.

    def activation(self, key: str = "hidden_act") -> Activation:
        name = self.config.get(key, "silu")
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise UnsuitedError(f"its activation is {shown(name)}, not silu or the tanh form of gelu")
        return _ACTIVATIONS[name]

    def rope(self, *, partial: bool = False) -> Rope:
        """The one rope of all layers. `partial` says whether the family can rotate a part of each head."""
        return read_rope(rope_options(self.config), self.head_dim, self.max_positions, partial=partial)

    def window(self) -> int:
        return min(self.config.size("sliding_window", 0, least=0, most=1 << 62), MAX_POSITIONS)

    def layer_types(self, default: Callable[[int], str], allowed: Iterable[str] = (FULL, SLIDING)) -> list[str]:
        kinds = self.config.get("layer_types")
        if kinds is None:
            return [default(index) for index in range(self.num_layers)]
        if len(kinds) != self.num_layers or not set(kinds) <= set(allowed):
            raise UnsuitedError(f"its layer_types are {shown(kinds)}")
        return list(kinds)

    def windows(self, window: int, slides: Callable[[int], bool]) -> list[int]:
        """Each layer's window. `slides` decides where there are no layer_types."""
        kinds = self.layer_types(lambda index: SLIDING if slides(index) else FULL)
        return [window if kind == SLIDING else 0 for kind in kinds]

    # Tensors.

    def vector(self, name: str, *shape: int) -> Vector:
        return Vector(math.prod(shape), Parameter(self.prefix + name, shape))

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(replace(self.vector(f"{name}.weight", size or self.hidden), offset=self.norm_offset), self.eps)

    def linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, precision: Precision = Precision.LOW
    ) -> Matrix:
        weight = Parameter(f"{self.prefix}{name}.weight", (outputs, inputs), Layout(1, outputs, inputs), precision)
        return Matrix(weight, Parameter(f"{self.prefix}{name}.bias", (outputs,)) if bias else None)

    def per_expert(self, name: str, layout: Layout, *, bias: bool = False) -> Matrix:
        """A matrix for each expert."""
        sides = (layout.inputs, layout.outputs) if layout.flipped else (layout.outputs, layout.inputs)
        biases = Parameter(f"{self.prefix}{name}_bias", (layout.count, layout.outputs)) if bias else None
        return Matrix(Parameter(self.prefix + name, (layout.count, *sides), layout), biases)

    def filter(self, name: str, channels: int, width_key: str, *, bias: bool = False) -> Filter:
        width = self.config.size(width_key, most=64)
        biases = self.vector(f"{name}.bias", channels) if bias else None
        return Filter(self.vector(f"{name}.weight", channels, 1, width), width, biases)

    # Blocks.

    def attention(
        self,
        index: int,
        rope: Rope | None,
        *,
        bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
        shape: tuple[int, int] | None = None,
        **changes: Any,
    ) -> Attention:
        """`shape` is the KV heads and the head size, where a layer has its own. `changes` replace any fields."""
        kv_heads, head_dim = shape or (self.kv_heads, self.head_dim)
        if self.heads % kv_heads or head_dim % 2:
            raise ValueError(f"{self.heads} heads of size {head_dim} cannot share {kv_heads} rotary KV heads")
        name = f"layers.{index}.self_attn"
        block = Attention(
            cache=index,
            heads=self.heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            query=self.linear(f"{name}.q_proj", self.heads * head_dim, self.hidden, bias=bias),
            key=self.linear(f"{name}.k_proj", kv_heads * head_dim, self.hidden, bias=bias),
            value=self.linear(f"{name}.v_proj", kv_heads * head_dim, self.hidden, bias=bias),
            out=self.linear(f"{name}.o_proj", self.hidden, self.heads * head_dim, bias=out_bias),
            scale=head_dim**-0.5,
            rope=rope,
            query_norm=self.norm(f"{name}.q_norm", head_dim) if head_norms else None,
            key_norm=self.norm(f"{name}.k_norm", head_dim) if head_norms else None,
        )
        return replace(block, **changes)

    def mlp(
        self, name: str, size: int | None = None, *, bias: bool = False, activation: Activation | None = None
    ) -> Mlp:
        size = size or self.config.size("intermediate_size")
        return Mlp(
            self.linear(f"{name}.gate_proj", size, self.hidden, bias=bias),
            self.linear(f"{name}.up_proj", size, self.hidden, bias=bias),
            self.linear(f"{name}.down_proj", self.hidden, size, bias=bias),
            activation or self.activation(),
        )

    def router(
        self, name: str, count_key: str, top_key: str = "num_experts_per_tok", *, bias: bool = False, **changes: Any
    ) -> Router:
        count = self.config.size(count_key, most=MAX_EXPERTS)
        projection = self.linear(name, count, self.hidden, bias=bias, precision=Precision.EXACT)
        return replace(Router(projection, self.config.size(top_key, most=count), Vector(count, offset=1)), **changes)

    def experts(self, name: str, router: Router, size: int, activation: Activation | None = None) -> Experts:
        count = router.projection.outputs
        gate, up = self.per_expert(f"{name}.gate_up_proj", Layout(count, 2 * size, self.hidden)).split(size, size)
        down = self.per_expert(f"{name}.down_proj", Layout(count, self.hidden, size))
        return Experts(router, gate, up, down, activation or self.activation())

    def layer(self, index: int, mixer: Block, *feed_forward: Block, scale: float = 1.0) -> Layer:
        """The usual pre-norm layer: a token mixer such as attention, and then the sum of the feed-forward blocks."""
        first, second = (self.norm(f"layers.{index}.{name}_layernorm") for name in ("input", "post_attention"))
        mixing = Residual((Branch(mixer, first),), scale=scale)
        return Layer((mixing, Residual(tuple(Branch(block, second) for block in feed_forward), scale=scale)))

    def prediction_head(
        self, layer: Layer, *, projection: str, embedding_norm: str, hidden_norm: str, final_norm: str
    ) -> PredictionHead:
        """A multi-token prediction layer as DeepSeek-V3 introduced it, from the names of its parts."""
        joined = self.linear(projection, self.hidden, 2 * self.hidden, precision=Precision.INT8)
        return PredictionHead(
            joined, (layer,), self.norm(final_norm), self.norm(embedding_norm), self.norm(hidden_norm)
        )

    def nextn_head(self, layer: Layer) -> PredictionHead:
        """With DeepSeek's names, as the layer after the last. Its copies of the embedding and LM head are not read."""
        name = f"layers.{self.num_layers}"
        norms = {"embedding_norm": f"{name}.enorm", "hidden_norm": f"{name}.hnorm"}
        return self.prediction_head(layer, projection=f"{name}.eh_proj", final_norm=f"{name}.shared_head.norm", **norms)

    def description(self, layers: Iterable[Layer], *, final_norm: str = "norm", **fields: Any) -> Description:
        embedding = self.linear("embed_tokens", self.vocab, self.hidden, precision=Precision.INT8)
        head = Matrix(replace(embedding.weight, name="lm_head.weight"))
        tied = self.config.flag("tie_word_embeddings")
        made = Description(embedding, tuple(layers), self.norm(final_norm), head, tied, self.max_positions)
        reach = min((rope.max_positions for rope in made.ropes), default=self.max_positions)
        return replace(made, max_positions=reach, prefix=self.prefix, **fields)
