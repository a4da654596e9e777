"""What a model and its prediction head have in common: layers of blocks."""

from tsllm.models.blocks import Attention, Block, LatentAttention, Layer
from tsllm.models.rope import Rope


class Layered:
    layers: tuple[Layer, ...]

    @property
    def blocks(self) -> list[Block]:
        return [branch.block for layer in self.layers for residual in layer.residuals for branch in residual.branches]

    @property
    def attentions(self) -> list[Attention]:
        return [block for block in self.blocks if isinstance(block, Attention)]

    @property
    def latent_attentions(self) -> list[LatentAttention]:
        return [block for block in self.blocks if isinstance(block, LatentAttention)]

    @property
    def ropes(self) -> list[Rope]:
        blocks = (block for block in self.blocks if isinstance(block, Attention | LatentAttention))
        return list(dict.fromkeys(block.rope for block in blocks if block.rope))
