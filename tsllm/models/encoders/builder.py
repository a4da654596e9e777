"""The pieces that encoders share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tsllm.checkpoints.labels import count_labels
from tsllm.checkpoints.parameters import Precision
from tsllm.models.blocks import (
    GELU,
    Activation,
    Attention,
    Block,
    Branch,
    Dense,
    Layer,
    LayerNorm,
    Matrix,
    Mlp,
    Residual,
    Vector,
)
from tsllm.models.builder import Builder
from tsllm.models.config import Config
from tsllm.models.description import Description
from tsllm.models.rope import Rope

QKV = "q_proj", "k_proj", "v_proj"
_OLD_NAMES = ("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")


@dataclass(frozen=True)
class Encoder:
    """One model_type."""

    prefix: str  # of its tensors' names within a sequence classifier
    describe: Callable[["EncoderBuilder"], Description]
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    aliases: Mapping[str, str] = field(default_factory=dict)  # from BERT's name for a key to the family's own
    own_classes: tuple[str, ...] = ()  # how the classes in auto_map begin, if it is published with its own code
    switch: str = ""  # the key that makes a decoder's family an encoder
    section: str = ""  # of config.json, if the encoder is the part of a larger model that lies under `prefix`
    unnumbered_token: Callable[[Mapping[str, Any]], int | None] = lambda config: None


class EncoderBuilder(Builder):
    """With `scores`, the description gets the head of a sequence classifier."""

    def __init__(self, config: Config, prefix: str, *, scores: bool) -> None:
        super().__init__(config, prefix)
        self.scores = scores

    @property
    def head(self) -> "EncoderBuilder":
        """For the tensors of a classifier's head, which lie outside the prefix."""
        return EncoderBuilder(self.config, "", scores=self.scores)

    def activation(self, key: str = "hidden_act") -> Activation:
        return GELU if self.config.get(key) == "gelu" else super().activation(key)

    def layer_norm(self, name: str, *, bias: bool = True, eps_key: str = "layer_norm_eps") -> LayerNorm:
        shift = self.vector(f"{name}.bias", self.hidden) if bias else Vector(self.hidden)
        return LayerNorm(self.vector(f"{name}.weight", self.hidden), shift, self.config.number(eps_key))

    def projections(self, name: str, *parts: str, bias: bool = True) -> list[Matrix]:
        """Square matrices, as attention's are."""
        return [self.linear(f"{name}.{part}", self.hidden, self.hidden, bias=bias) for part in parts]

    def self_attention(self, matrices: Iterable[Matrix], rope: Rope | None = None, **changes: Any) -> Attention:
        """From the matrices for the queries, keys, values and output.

        A step holds whole texts, so no keys or values outlive it, and all layers share one layer of the KV cache.
        """
        if self.heads * self.head_dim != self.hidden:
            raise ValueError(f"{self.heads} heads of size {self.head_dim} do not make a hidden_size of {self.hidden}")
        query, key, value, out = matrices
        heads, size = self.heads, self.head_dim
        return Attention(0, heads, heads, size, query, key, value, out, size**-0.5, rope, looks_ahead=True, **changes)

    def plain_mlp(
        self, first: str, second: str, size_key: str = "intermediate_size", activation_key: str = "hidden_act"
    ) -> Mlp:
        size = self.config.size(size_key)
        up, down = self.linear(first, size, self.hidden, bias=True), self.linear(second, self.hidden, size, bias=True)
        return Mlp(up, None, down, self.activation(activation_key))

    def post_norm_layer(self, attention: Attention, first_norm: str, mlp: Mlp, second_norm: str) -> Layer:
        """BERT's layer, with a norm after each residual connection."""

        def then_norm(block: Block, name: str) -> Residual:
            return Residual((Branch(block),), sum_norm=self.layer_norm(name))

        return Layer((then_norm(attention, first_norm), then_norm(mlp, second_norm)))

    def position_table(self) -> Vector:
        return self.vector("embeddings.position_embeddings.weight", self.max_positions, self.hidden)

    def segment_table(self) -> Vector | None:
        count = self.config.size("type_vocab_size", least=0)
        return self.vector("embeddings.token_type_embeddings.weight", count, self.hidden) if count else None

    def dense(self, name: str, outputs: int | None = None, *, bias: bool = True, **fields: Any) -> Dense:
        """A layer of the head, by its whole name. Without `outputs`, it is the last, with one for each label."""
        head, outputs = self.head, outputs or count_labels(self.config.given)
        biases = head.vector(f"{name}.bias", outputs) if bias else None
        return Dense(head.vector(f"{name}.weight", outputs, self.hidden), biases, **fields)

    def scorer(self, inner: str, last: str, activation: str = "Tanh") -> tuple[Dense, ...]:
        """The usual head of two layers, if one is wanted."""
        return (self.dense(inner, self.hidden, activation=activation), self.dense(last)) if self.scores else ()

    def encoder(self, layers: Iterable[Layer], *, table: str = "word_embeddings", **fields: Any) -> Description:
        """`fields` replace any of the description's."""
        embedding = self.linear(f"embeddings.{table}", self.vocab, self.hidden, precision=Precision.INT8)
        length = fields.pop("max_positions", self.max_positions) - fields.get("first_position", 0)
        usual = Description(
            *(embedding, tuple(layers), None, None, False, length),
            embedding_norm=self.layer_norm("embeddings.LayerNorm"),
            is_encoder=True,
            longest_run=length,
            prefix=self.prefix,
            renames=_OLD_NAMES,
            spare_tensors=("embeddings.position_ids", "embeddings.token_type_ids"),
        )
        return replace(usual, **fields)


# What BERT's configuration, and those that copy it, assume.
DEFAULTS: dict[str, Any] = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
DEFAULTS |= {"intermediate_size": 3072, "max_position_embeddings": 512, "type_vocab_size": 2}
DEFAULTS |= {"layer_norm_eps": 1e-12, "hidden_act": "gelu"}
