"""The Description of a whole model: its embedding, layers, final norm and LM head."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TypeVar

from tsllm.checkpoints.parameters import Parameter
from tsllm.models.blocks import (
    Attention,
    Branch,
    Dense,
    Experts,
    HyperConnection,
    Layer,
    LayerNorm,
    Matrix,
    Norm,
    Residual,
    Vector,
)
from tsllm.models.layered import Layered
from tsllm.models.prediction_head import PredictionHead
from tsllm.models.rope import Rope
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, RecurrentSpec, SlidingWindowSpec

Part = TypeVar("Part")


@dataclass(frozen=True)
class Description(Layered):
    """logits = softcap(logit_scale * head(final_norm(layers(embedding_scale * embedding[token]))))"""

    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Matrix | None  # without one, a runner gives hidden states in place of logits
    tied: bool  # the head is the embedding, unless the checkpoint has one that differs
    max_positions: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    stream_mixer: HyperConnection | None = None  # joins the residual streams, which start as copies of the embedding
    prediction_head: PredictionHead | None = None  # `blocks` and what follows from them leave it out; `parts` do not

    # Encoders may add a row of two more tables to a token's embedding, and then normalise it.
    positions: Vector | None = None
    first_position: int = 0  # the row of the first token
    segments: Vector | None = None
    embedding_norm: LayerNorm | None = None
    is_encoder: bool = False  # attention is bidirectional, so each text must be computed in one step
    longest_run: int = 0  # the most tokens in one span of bidirectional attention
    scorer: tuple[Dense, ...] = ()  # from a pair's first hidden state, or a decoder's last, to its relevance
    scorer_pooling: str = "cls"  # how an encoder's hidden states become the scorer's input
    projection: Matrix | None = None  # in a model with no head, it follows the final norm
    image_layers: int = 0  # how many of the first layers get extra image features added after them (DeepStack)

    # How checkpoints name things. The parameters have the names that transformers' modules give them.
    name: str = ""  # of the architecture
    prefix: str = "model."  # of every parameter but the head
    renames: tuple[tuple[str, str], ...] = ()  # a piece of a published name, and what replaces it
    splits: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a fused module, and those that take equal runs of its rows
    spare_tensors: tuple[str, ...] = ()  # prefixes of tensors that may be present and are not run

    @property
    def vocab(self) -> int:
        return self.embedding.layout.count * self.embedding.outputs

    @property
    def hidden(self) -> int:
        return self.embedding.layout.inputs

    @property
    def streams(self) -> int:
        """How many residual streams there are, each `hidden` wide."""
        return self.stream_mixer.streams if self.stream_mixer else 1

    @property
    def outputs(self) -> int:
        return self.vocab if self.head else self.projection.outputs if self.projection else self.hidden

    @property
    def has_experts(self) -> bool:
        return any(isinstance(block, Experts) for block in self.blocks)

    @property
    def window(self) -> int:
        """The widest sliding window, or 0 if there is none."""
        return max((block.window for block in self.attentions), default=0)

    @property
    def paged_groups(self) -> list[str]:
        """The cache groups in which a sequence has a block table."""
        return list(dict.fromkeys([FULL, *(block.cache_group for block in self.attentions)]))

    def cache_specs(self, block_bytes: Mapping[str, int], block_size: int, step_tokens: int) -> tuple[CacheSpec, ...]:
        """`block_bytes` has the size of a block in each group that has layers, as one runner lays it out."""
        specs = [CacheSpec(FULL, block_bytes.get(FULL, 0))]
        if window := self.window:
            max_blocks = -(-(window + step_tokens) // block_size) + 1
            specs.append(SlidingWindowSpec(WINDOW, block_bytes[WINDOW], window, max_blocks))
        if block_bytes.get(STATE):
            specs.append(RecurrentSpec(STATE, block_bytes[STATE]))
        return tuple(specs)

    def parts(self, kind: type[Part]) -> list[Part]:
        """Every distinct part of this kind, in the order that a step comes to them."""
        return list(dict.fromkeys(find_parts(self, kind)))

    def with_attention(self, change: Callable[[Attention], Attention]) -> "Description":
        def branch(old: Branch) -> Branch:
            return replace(old, block=change(old.block)) if isinstance(old.block, Attention) else old

        def residual(old: Residual) -> Residual:
            return replace(old, branches=tuple(map(branch, old.branches)))

        def layers(old: tuple[Layer, ...]) -> tuple[Layer, ...]:
            return tuple(replace(layer, residuals=tuple(map(residual, layer.residuals))) for layer in old)

        head = self.prediction_head and replace(self.prediction_head, layers=layers(self.prediction_head.layers))
        return replace(self, layers=layers(self.layers), prediction_head=head)

    def ties(self) -> list[list[Parameter]]:
        """The parameters, each in a list with any that share its tensor."""
        if not self.head:
            return [[parameter] for parameter in self.parts(Parameter)]
        embedding, head = self.embedding.weight, self.head.weight
        alone = [[parameter] for parameter in self.parts(Parameter) if parameter not in (embedding, head)]
        return [[embedding, head], *alone] if self.tied else [[embedding], *alone, [head]]


def find_parts(part: object, kind: type[Part]) -> Iterator[Part]:
    if isinstance(part, kind):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from find_parts(item, kind)
    elif is_dataclass(part) and not isinstance(part, Rope):
        for field in fields(part):
            yield from find_parts(getattr(part, field.name), kind)
