"""What each cache group of a model is: the layers that remember the past in one way, and the size of their blocks.

A model has a list of specs. The memory plan, the block manager and the runners all go through that list, so a new
way to remember is a class here, and a CacheGroup that block_manager.py makes for it.
"""

from dataclasses import dataclass

# The names of the usual groups. Every model's list starts with FULL, whose blocks count a sequence's tokens even where
# no layer keeps anything in them.
FULL, WINDOW, STATE = "full", "window", "state"

USUAL_REQUEST_TOKENS = 1024
_STATES_PER_REQUEST = 4  # more than a finished one leaves, since short requests need a state as much as long ones


@dataclass(frozen=True)
class CacheSpec:
    """Layers that keep something for every position, as full attention does."""

    name: str
    block_bytes: int  # of all the group's layers

    def blocks_held(self, token_blocks: int) -> int:
        """The most blocks that one sequence holds, if its tokens fill `token_blocks` blocks."""
        return token_blocks

    def blocks_beside(self, token_blocks: int, block_size: int) -> int:
        """The blocks that requests of a usual length take here, while they fill `token_blocks` blocks between them."""
        return token_blocks

    def describe(self, count: int) -> str:
        return f"{count} {self.name} blocks"


@dataclass(frozen=True)
class SlidingWindowSpec(CacheSpec):
    """Layers that look back only `window` positions."""

    window: int
    max_blocks: int  # that one sequence holds: its window, and a step's tokens

    def blocks_held(self, token_blocks: int) -> int:
        return min(token_blocks, self.max_blocks)

    def describe(self, count: int) -> str:
        return f"{count} more for sliding windows"


@dataclass(frozen=True)
class RecurrentSpec(CacheSpec):
    """Layers that fold the past into a state of fixed size. A block is one sequence's state."""

    def blocks_held(self, token_blocks: int) -> int:
        return min(token_blocks, 1)

    def blocks_beside(self, token_blocks: int, block_size: int) -> int:
        return _STATES_PER_REQUEST * token_blocks * block_size // USUAL_REQUEST_TOKENS

    def describe(self, count: int) -> str:
        return f"{count} recurrent states"
