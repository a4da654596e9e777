"""The prefix cache's tree: a node for each full block of tokens, under the node of the block before it.

A node is found by its parent and its own tokens, so equal nodes mean equal tokens from the very start. There is no
hash to collide.
"""


class Prefix:
    """The tokens from the start of a sequence to the end of one of its blocks."""

    __slots__ = ("blocks", "children", "is_fork", "parent", "pins", "tokens")

    def __init__(self, parent: "Prefix | None" = None, tokens: bytes = b"") -> None:
        self.parent = parent
        self.tokens = tokens  # of the last block
        self.children: dict[bytes, Prefix] = {}
        self.blocks: dict[object, int] = {}  # by cache group: what it keeps for this prefix
        self.pins = 0  # sequences whose paths end here
        self.is_fork = False  # prompts have been seen to part here, so a state is worth saving

    def child(self, tokens: bytes) -> "Prefix":
        if tokens not in self.children:
            self.children[tokens] = Prefix(self, tokens)
        return self.children[tokens]

    def prune(self) -> None:
        """Leave the tree if nothing needs this node, and take along the ancestors that only it needed."""
        node = self
        while node.parent and not (node.children or node.blocks or node.pins):
            del node.parent.children[node.tokens]
            node = node.parent
