"""Prompts as paths in one prefix tree.

A *segment* is a run of blocks that branches off its parent at some depth. A prompt may end, and a
child may branch, anywhere along a segment. The longest prompts claim their blocks first, so a
conversation of any number of turns lies on one segment and a path has few steps. Depths count
blocks from the start of the prompt.
"""

from array import array
from collections.abc import Sequence

import attrs

NO_SEGMENT = -1
FILE_SCOPE = ""
"""The scope of the first file whose hash ids hold across its plays."""

Span = tuple[int, int, int]
"""A segment, and the depths from and to which a prompt follows it."""


def _integers() -> "array[int]":
    return array("q")


@attrs.frozen
class PrefixTree:
    block_tokens: int
    # One entry for each segment. A parent comes before its children.
    parent: "array[int]" = attrs.field(factory=_integers, repr=False)
    start: "array[int]" = attrs.field(factory=_integers, repr=False)
    end: "array[int]" = attrs.field(factory=_integers, repr=False)
    id_offset: "array[int]" = attrs.field(factory=_integers, repr=False)
    scope: list[str] = attrs.field(factory=list, repr=False)
    """Equal hash ids mean equal content only within one scope."""
    # One entry for each distinct block.
    ids: "array[int]" = attrs.field(factory=lambda: array("Q"), repr=False)
    # One entry for each prompt, by request index.
    leaf: "array[int]" = attrs.field(factory=_integers, repr=False)
    depth: "array[int]" = attrs.field(factory=_integers, repr=False)

    def path(self, index: int) -> list[Span]:
        """The spans of a request's prompt, from its first block to its last."""
        spans = []
        segment, end = self.leaf[index], self.depth[index]
        while segment != NO_SEGMENT:
            start = self.start[segment]
            spans.append((segment, start, end))
            segment, end = self.parent[segment], start
        spans.reverse()
        return spans

    def block_numbers(self, segment: int, start: int, end: int) -> range:
        """Where a span's blocks lie in `ids`. Each distinct block has its own number."""
        base = self.id_offset[segment] - self.start[segment]
        return range(base + start, base + end)

    def hash_ids(self, segment: int, start: int, end: int) -> "array[int]":
        numbers = self.block_numbers(segment, start, end)
        return self.ids[numbers.start : numbers.stop]

    def with_scope_prefix(self, prefix: str) -> "PrefixTree":
        """The same shape with content of its own."""
        renamed = {scope: prefix + scope for scope in set(self.scope)}
        return attrs.evolve(self, scope=[renamed[scope] for scope in self.scope])

    def select(self, indexes: Sequence[int]) -> "PrefixTree":
        """Only these prompts, in this order."""
        leaf, depth = self.leaf, self.depth
        return attrs.evolve(
            self,
            leaf=array("q", [leaf[index] for index in indexes]),
            depth=array("q", [depth[index] for index in indexes]),
        )


def join_trees(trees: Sequence[PrefixTree]) -> PrefixTree:
    """Trees of one block size side by side, sharing nothing."""
    joined = PrefixTree(trees[0].block_tokens)
    for tree in trees:
        segments, blocks = len(joined.parent), len(joined.ids)
        joined.parent.extend(parent if parent == NO_SEGMENT else parent + segments for parent in tree.parent)
        joined.start.extend(tree.start)
        joined.end.extend(tree.end)
        joined.id_offset.extend(offset + blocks for offset in tree.id_offset)
        joined.scope.extend(tree.scope)
        joined.ids.extend(tree.ids)
        joined.leaf.extend(leaf + segments for leaf in tree.leaf)
        joined.depth.extend(tree.depth)
    return joined
