"""What a model and its prediction head have in common: layers of blocks."""

from tsllm.models.blocks import Attention, Block, Layer


class Layered:
    layers: tuple[Layer, ...]

    @property
    def blocks(self) -> list[Block]:
        return [branch.block for layer in self.layers for residual in layer.residuals for branch in residual.branches]

    @property
    def attentions(self) -> list[Attention]:
        return [block for block in self.blocks if isinstance(block, Attention)]
