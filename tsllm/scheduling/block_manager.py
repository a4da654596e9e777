"""A sequence's place in each cache group, and the prefix cache over them all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tsllm.scheduling.cache_groups import CacheGroup, PagedGroup, SlidingWindowGroup
from tsllm.scheduling.cache_specs import FULL, CacheSpec, RecurrentSpec, SlidingWindowSpec
from tsllm.scheduling.prefix_tier import PrefixTier
from tsllm.scheduling.prefixes import Prefix
from tsllm.scheduling.sequence import Sequence
from tsllm.scheduling.states import StateGroup

_GROUPS: dict[type[CacheSpec], Callable[[Any, int, int, int | None], CacheGroup]] = {
    CacheSpec: PagedGroup,
    SlidingWindowSpec: SlidingWindowGroup,
    RecurrentSpec: StateGroup,
}


class BlockManager:
    """The cache groups of a model. `num_blocks` and `max_idle` have a count for each, by its name."""

    def __init__(
        self,
        specs: Iterable[CacheSpec],
        num_blocks: Mapping[str, int],
        block_size: int,
        *,
        caching: bool = True,
        max_idle: Mapping[str, int] | None = None,
    ) -> None:
        self.block_size = block_size
        self.caching = caching
        self.groups = {
            spec.name: _GROUPS[type(spec)](spec, num_blocks[spec.name], block_size, (max_idle or {}).get(spec.name))
            for spec in specs
        }
        self._groups = list(self.groups.values())
        self._paged = [group for group in self._groups if isinstance(group, PagedGroup)]
        # A span names one slot, so all recurrent layers share a group.
        self.states = next((group for group in self._groups if isinstance(group, StateGroup)), None)
        self._roots: defaultdict[int, Prefix] = defaultdict(Prefix)  # each adapter has a prefix tree of its own

    @property
    def usage(self) -> float:
        """The share of the fullest group that sequences hold."""
        return max(1 - group.num_free / group.num_blocks for group in self._groups)

    @property
    def num_tokens(self) -> int:
        """That the first group, whose layers keep every position, has room for."""
        return self._groups[0].num_blocks * self.block_size

    def expect(self, sequence: Sequence) -> None:
        """Note where a waiting prompt parts from the others, so that whoever passes there first saves the state."""
        if not self.caching or sequence.prefixes:
            return
        if known := self._known_prefixes(sequence):
            known[-1].is_fork = True
        self._extend_path(sequence, sequence.logits_from // self.block_size)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence without blocks its cached prefix, if there is room for all of its tokens."""
        hit = self.resumable(sequence.prefixes or self._known_prefixes(sequence))
        token_blocks = self.blocks_for(len(sequence.tokens))
        if not all(group.can_admit(hit, token_blocks) for group in self._groups):
            return False
        self._extend_path(sequence, len(hit))
        sequence.num_computed_tokens, sequence.num_published = len(hit) * self.block_size, len(hit)
        for group in self._groups:
            group.admit(sequence, hit)
        return True

    def resume(self, sequence: Sequence) -> int:
        """Return where a running sequence's next span starts, and release what it no longer needs from there."""
        if self.states:  # first, since it decides where the windows start
            self.states.resume(sequence)
        for group in self._paged:
            group.resume(sequence)
        return sequence.num_computed_tokens

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Make room for the sequence's first `num_tokens`, or change nothing and return False."""
        missing = self.blocks_for(num_tokens) - len(sequence.block_tables[FULL])
        if missing <= 0:
            return True
        if not all(group.can_take(missing) for group in self._paged):
            return False
        for group in self._paged:
            group.grow(sequence, missing)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full, computed blocks to others. One that ends in a stand-in waits for a step."""
        count = sequence.num_computed_tokens // self.block_size
        if not self.caching or count == sequence.num_published:
            return
        count -= sequence.tokens[count * self.block_size - 1] < 0
        self._extend_path(sequence, count)
        for group in self._paged:
            group.publish(sequence, range(sequence.num_published, count))
        sequence.num_published = count

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.finish(sequence)
        if sequence.prefixes:
            sequence.prefixes[-1].pins -= 1
            sequence.prefixes[-1].prune()
        del sequence.prefixes[:]
        sequence.num_computed_tokens = sequence.num_published = 0

    def clear_cache(self) -> None:
        for group in self._groups:
            group.clear_cache()

    def forget_adapter(self, adapter: int) -> None:
        """Drop an adapter's cached blocks and states, since its number will be used again. It has no sequence left."""
        nodes = [self._roots.pop(adapter, Prefix())]
        for node in nodes:
            nodes += node.children.values()
        for node in nodes:
            for group in self._groups:
                if group in node.blocks:
                    group.forget(node.blocks[group])

    def audit(self, sequences: Iterable[Sequence], tier: PrefixTier | None = None) -> None:
        """Raise unless exactly these sequences hold blocks, and the tree has no node that nothing needs."""
        sequences = list(sequences)
        for group in self._groups:
            group.audit([*group.held_by(sequences), *(tier.held(group.name) if tier else ())])
        ends = [sequence.prefixes[-1] for sequence in sequences if sequence.prefixes]
        nodes = [node for root in self._roots.values() for node in root.children.values()]
        for node in nodes:
            if node.pins != ends.count(node) or not (node.children or node.blocks or node.pins):
                raise AssertionError("the prefix tree has a node that should have been pruned")
            nodes += node.children.values()

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def resumable(self, path: list[Prefix]) -> list[Prefix]:
        """The longest start of a path from whose end every group can go on."""
        answers = zip(*(group.resumable(path) for group in self._groups), strict=False)
        return path[: max((depth for depth, each in enumerate(answers, 1) if all(each)), default=0)]

    def _tokens(self, sequence: Sequence, index: int) -> bytes:
        """A block's key in the prefix tree: its tokens, the images that start in it, and for the first, the salt."""
        start, end = index * self.block_size, (index + 1) * self.block_size
        tokens = sequence.tokens[start:end].tobytes()
        if index and not sequence.mm_embeddings:
            return tokens
        images = [(each.start, each.key) for each in sequence.mm_embeddings if start <= each.start < end]
        others = images if index else (sequence.cache_salt, images)
        return tokens + repr(others).encode() if others else tokens

    def _known_prefixes(self, sequence: Sequence) -> list[Prefix]:
        """The nodes that the tree has for the tokens that the sequence may skip."""
        path = [self._roots[sequence.adapter]]
        for index in range(sequence.logits_from // self.block_size):
            if not (child := path[-1].children.get(self._tokens(sequence, index))):
                break
            path.append(child)
        return path[1:]

    def _extend_path(self, sequence: Sequence, count: int) -> None:
        path = sequence.prefixes
        if count <= len(path):
            return
        if path:
            path[-1].pins -= 1
        for index in range(len(path), count):
            path.append((path[-1] if path else self._roots[sequence.adapter]).child(self._tokens(sequence, index)))
        path[-1].pins += 1
