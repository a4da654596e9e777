"""The building blocks of a model's description. runners/reference/ops.py has the reference implementation of each."""

import math
from dataclasses import dataclass

import numpy as np

from tsllm.checkpoints.parameters import Layout, Parameter
from tsllm.models.rope import Rope
from tsllm.scheduling.cache_specs import FULL, WINDOW


@dataclass(frozen=True)
class Rows:
    """The rows r of a fused matrix for which r % period lies in [first, first + run)."""

    first: int
    run: int
    period: int
    pieces: tuple[int, ...] = ()  # sizes that add up to `run`: every period's first piece comes first, then the second


@dataclass(frozen=True)
class Matrix:
    """A linear map, or one for each expert."""

    weight: Parameter
    bias: Parameter | None = None
    rows: Rows | None = None  # None for all

    @property
    def layout(self) -> Layout:
        whole = self.weight.layout
        assert whole
        outputs = whole.outputs // self.rows.period * self.rows.run if self.rows else whole.outputs
        return Layout(whole.count, outputs, whole.inputs)

    @property
    def outputs(self) -> int:
        return self.layout.outputs

    def split(self, *runs: int) -> list["Matrix"]:
        """The matrices whose rows take turns in this one: runs[0] rows of the first, runs[1] of the second..."""
        period = sum(runs)
        return [Matrix(self.weight, self.bias, Rows(sum(runs[:i]), run, period)) for i, run in enumerate(runs)]


@dataclass(frozen=True)
class HeadMatrices(Matrix):
    """Rows that a runner applies to each head by itself. If `transposed`, it goes from their outputs to the inputs."""

    heads: int = 1
    transposed: bool = False


@dataclass(frozen=True)
class Vector:
    """scale * (offset + stored), flattened. Without a stored part it is constant."""

    size: int
    stored: Parameter | None = None
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """An RMS norm. On a longer input it applies to each run of the weight's size, as to each head."""

    weight: Vector
    eps: float


@dataclass(frozen=True)
class LayerNorm:
    """weight * (x - mean) / deviation + bias"""

    weight: Vector
    bias: Vector
    eps: float


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(g * (linear + cubic * g^2)) * (u + up_offset). g is capped at `limit`, and u clamped to it."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0
    exact_gelu: bool = False  # the normal distribution's Phi(g) replaces the sigmoid
    squared_relu: bool = False  # max(g, 0) replaces the sigmoid


SILU = Activation()
GELU = Activation(exact_gelu=True)
RELU2 = Activation(squared_relu=True)
GELU_TANH = Activation(2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)


@dataclass(frozen=True)
class PositionBias:
    """Is added to attention's scores. It depends on the head, and on a key's position less the query's."""

    table: Vector  # [buckets, heads]
    heads: int
    buckets: tuple[int, ...]  # for each of those differences from -n to n, which are all that a text can have

    def by_offset(self, table: np.ndarray) -> np.ndarray:
        """[heads, 2 * n + 1], from the values of `table`."""
        return np.ascontiguousarray(table.reshape(-1, self.heads)[list(self.buckets)].T)


@dataclass(frozen=True)
class Indexer:
    """Makes attention sparse: a query sees its best groups of consecutive tokens, and its own unfinished group.

    A group's key is key_norm(the mean of its tokens' keys), and the attention's rope turns it as the first of them.
    Its score is the sum over the heads of relu(query . key). The earlier group wins a tie.
    """

    heads: int
    head_dim: int
    query: Matrix
    key: Matrix  # one head
    query_norm: Norm
    key_norm: Norm
    group_size: int  # tokens; it divides a block of the KV cache
    top_groups: int


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. It is causal, unless `looks_ahead` is set."""

    cache: int  # the layer whose keys and values it reads: its own, unless it has no `key`
    heads: int
    kv_heads: int
    head_dim: int
    query: Matrix
    key: Matrix | None
    value: Matrix | None  # if None while `key` is set, the key projection also gives the values
    out: Matrix
    scale: float
    rope: Rope | None
    window: int = 0  # positions that a query sees, itself included; 0 for all
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gate: Matrix | None = None  # its sigmoid multiplies the heads' output; it may have just one output for each head
    sinks: Vector | None = None  # for each head, the score of a key whose value is zero
    softcap: float = 0.0
    growth: float = 0.0  # queries grow by 1 + growth * log(1 + position // growth_period)
    growth_period: int = 1
    looks_ahead: bool = False  # attention is bidirectional within an image, or within an encoder's text
    radius: int = 0  # an encoder's window: a query sees this many positions on each side; 0 for all
    position_bias: PositionBias | None = None
    indexer: Indexer | None = None

    @property
    def cache_group(self) -> str:
        return WINDOW if self.window else FULL


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention. A token caches one latent and one rotary key, which all heads share.

    A head's key is [key_up(latent), rotary key], and its value is value_up(latent).
    """

    cache: int  # its layer
    heads: int
    rank: int  # of the latent
    rope_dim: int
    nope_dim: int  # of a query or a key, before the part that turns
    value_dim: int
    query_down: Matrix | None  # with its norm, it comes before `query`
    query_norm: Norm | None
    latent: Matrix  # gives the latent, and then the rotary key
    latent_norm: Norm
    query: Matrix
    key_up: HeadMatrices
    value_up: HeadMatrices
    out: Matrix
    scale: float
    rope: Rope
    interleaved: bool = True  # the rope turns neighbours together
    growth: float = 0.0  # as in Attention
    growth_period: int = 1

    @property
    def cache_group(self) -> str:
        return FULL


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x), up(x)))"""

    gate: Matrix
    up: Matrix | None  # None in an MLP without gating
    down: Matrix
    activation: Activation
    output_gate: Matrix | None = None  # the sigmoid of its one output multiplies the result


@dataclass(frozen=True)
class Router:
    """Chooses a token's experts, and weighs them."""

    projection: Matrix
    top_k: int
    expert_scale: Vector
    normalize: bool = True  # the chosen weights add up to 1, before expert_scale
    sigmoid: bool = False  # scores are sigmoids rather than a softmax
    norm: Norm | None = None  # replaces the branch's norm, for the router alone
    choice_bias: Vector | None = None  # added to the scores that choose, not to the weights
    groups: int = 1
    top_groups: int = 1  # only the groups whose best experts score highest are open
    group_best: int = 2  # how many of those count: one or two


@dataclass(frozen=True)
class Experts:
    """The weighted sum of the MLPs that a router chooses."""

    router: Router
    gate: Matrix
    up: Matrix | None  # None in experts without gating
    down: Matrix
    activation: Activation
    to_latent: Matrix | None = None  # narrows the experts' input, but not the router's
    from_latent: Matrix | None = None  # widens their sum again


@dataclass(frozen=True)
class Filter:
    """A causal depthwise convolution."""

    taps: Vector  # [channels, width], oldest first
    width: int
    bias: Vector | None = None

    @property
    def channels(self) -> int:
        return self.taps.size // self.width


@dataclass(frozen=True)
class ShortConv:
    """out(out_gate(x) * filter(in_gate(x) * value(x)))"""

    in_gate: Matrix
    out_gate: Matrix
    value: Matrix
    out: Matrix
    filter: Filter


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule: linear attention whose state is a matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    qkv: Matrix
    filter: Filter  # on qkv, followed by SiLU
    decay: Matrix  # a head's state shrinks by exp(-exp(log_rate) * softplus(decay(x) + decay_bias))
    log_rate: Vector
    decay_bias: Vector
    strength: Matrix  # its sigmoid is how strongly a token is written
    gate: Matrix  # its SiLU multiplies the heads' normalised output
    out_norm: Norm
    out: Matrix
    sigmoid_gate: bool = False  # the gate's sigmoid replaces its SiLU


@dataclass(frozen=True)
class Mamba2:
    """A selective state space. Each channel has a state of `state_dim` numbers, and a group's heads share B and C.

    state = exp(-exp(log_rate) * dt) * state + dt * x * B, and the channel's output is C . state + skip * x.
    """

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    xbc: Matrix  # every channel's x, every group's B, and every group's C
    filter: Filter  # on xbc, followed by SiLU
    step: Matrix  # a head's dt is softplus(step(x) + step_bias), clamped to min_step and max_step
    step_bias: Vector
    log_rate: Vector
    skip: Vector
    gate: Matrix  # its SiLU multiplies the output, before the norm
    out_norm: Norm  # of each group by itself, though its weight spans them all
    out: Matrix
    min_step: float = 0.0
    max_step: float = math.inf

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class LayerInput:
    """out(activation(gate(x), own)), where `own` depends only on the token and the layer.

    own = mix_scale * (context_norm(context_scale * context(embedding)) + table_scale * table[token, columns])
    """

    gate: Matrix
    out: Matrix
    activation: Activation
    context: Matrix
    context_scale: float
    context_norm: Norm
    table: Matrix | None
    first_column: int
    table_scale: float
    mix_scale: float


@dataclass(frozen=True)
class NgramEmbedding:
    """g + silu(filter(filter_norm(g))), for each residual stream x. It reads and writes all streams side by side.

    g = value(e) * sigmoid(signed_sqrt(key_norm(key(e)) . query_norm(x) / sqrt(hidden))), where e has a row of the
    table for each head. The heads are divided evenly among the n-grams of 2 to `ngram_size` tokens that end here.
    A head's row is offset + hash % size, and the hash is the XOR over i of multipliers[i] * the token i places back.
    """

    ngram_size: int
    boundary: int  # an earlier token of this id, or the sequence's start, makes all tokens before it count as this
    multipliers: Parameter  # these three are int64
    head_sizes: Parameter
    head_offsets: Parameter
    table: Matrix
    key: Matrix
    value: Matrix
    key_norm: Norm  # the norms take each stream by itself, with its own part of the weight
    query_norm: Norm
    filter_norm: Norm
    filter: Filter
    dilation: int  # tokens from one of the filter's taps to the next

    @property
    def heads(self) -> int:
        return self.head_sizes.shape[0]

    @property
    def streams(self) -> int:
        return self.key.outputs // self.value.outputs

    @property
    def filter_span(self) -> int:
        return (self.filter.width - 1) * self.dilation + 1


Block = Attention | LatentAttention | Mlp | Experts | ShortConv | DeltaRule | Mamba2 | LayerInput | NgramEmbedding


@dataclass(frozen=True)
class Branch:
    """post_norm(block(norm(x)))"""

    block: Block
    norm: Norm | LayerNorm | None = None
    post_norm: Norm | None = None


@dataclass(frozen=True)
class HyperConnection:
    """Between several residual streams x and a sublayer that takes one. With n = norm(x), for each stream by itself:

    The sublayer reads the mean over the streams of n * sigmoid(up(silu(down(n) / streams))).
    Each stream gains its result, times that stream's 2 * sigmoid(inject(n) / streams).
    """

    streams: int
    norm: Norm  # each stream has its own part of the weight
    down: Matrix
    up: Matrix
    inject: Matrix | None  # None after the last layer, where the streams are only read


@dataclass(frozen=True)
class Residual:
    """sum_norm(x + scale * post_norm(the sum of the branches))"""

    branches: tuple[Branch, ...]
    post_norm: Norm | None = None
    scale: float = 1.0
    sum_norm: LayerNorm | None = None
    hyper_connection: HyperConnection | None = None  # with it, the residual and its branches have no norms or scale


@dataclass(frozen=True)
class Layer:
    """One transformer layer: its residual sublayers in order, and then an optional scale for the result."""

    residuals: tuple[Residual, ...]
    scale: Vector | None = None


@dataclass(frozen=True)
class Dense:
    """norm(activation(weight * x + bias)), which is applied to a text's pooled vector, outside the runner."""

    weight: Vector  # [outputs, inputs]
    bias: Vector | None = None
    activation: str = "Identity"  # the name of its class in torch.nn
    norm: LayerNorm | None = None
