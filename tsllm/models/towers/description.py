"""The description of a vision tower: a transformer over an image's patches, and the projectors into the decoder."""

from dataclasses import dataclass
from typing import Literal

from tsllm.models.blocks import GELU, Activation, Attention, LayerNorm, Matrix, Mlp, Norm, Vector
from tsllm.models.description import Part, find_parts


@dataclass(frozen=True)
class TowerLayer:
    """x += attention(attention_norm(x)), and then x += mlp(mlp_norm(x))."""

    attention_norm: Norm | LayerNorm
    attention: Attention
    mlp_norm: Norm | LayerNorm
    mlp: Mlp
    windowed: bool = False  # a patch sees only its own window, rather than its whole tile


@dataclass(frozen=True)
class PositionTable:
    """A learned embedding for each place on a square grid, row by row, after the class token's if there is one."""

    table: Vector
    side: int
    resizing: Literal["none", "nearest", "bilinear"] = "none"  # for a tile with another grid


@dataclass(frozen=True)
class Projector:
    """matrices(merged_norm(merge(norm(states)))), with the activation between two matrices.

    Merging puts the states of a token's patches side by side, or takes their mean if `pools` is set.
    """

    depths: tuple[int, ...]  # it takes the states after so many layers; several go side by side
    matrices: tuple[Matrix, ...]
    activation: Activation = GELU
    norm: Norm | LayerNorm | None = None
    pools: bool = False
    merged_norm: Norm | LayerNorm | None = None


@dataclass(frozen=True)
class TowerDescription:
    """An image is one tile or several, and no tile sees another. The parameters have transformers' modules' names."""

    patch_size: int
    patch_embedding: Matrix
    layers: tuple[TowerLayer, ...]
    projectors: tuple[Projector, ...]  # for a token's embedding, then for each of the decoder's first layers
    merge: int = 1  # a token stands for a square with so many patches on a side
    positions: PositionTable | None = None
    class_embedding: Vector | None = None  # a row in front of the patches
    skips_first: bool = False  # the projectors leave out the first row
    embedding_norm: LayerNorm | None = None
    window: int = 0  # tokens on a side of the windowed layers' squares

    @property
    def hidden(self) -> int:
        return self.patch_embedding.outputs

    @property
    def outputs(self) -> int:
        return self.projectors[0].matrices[-1].outputs

    def parts(self, kind: type[Part]) -> list[Part]:
        """Every distinct part of this kind, in the order that a tile comes to them."""
        return list(dict.fromkeys(find_parts(self, kind)))
