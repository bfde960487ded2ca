"""Grows a prefix tree from hash ids, and packs it so that paths are short."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction

from graphcore.errors import InputError
from graphcore.limits import MAX_BLOCKS
from graphcore.prefix_tree import NO_SEGMENT, PrefixTree, Span

Position = tuple[int, int]
"""A place in the growing tree: a strand, and a depth in blocks. Equal prefixes have equal positions."""

_FIRST_PRIVATE_ID = 1 << 62
_SCAN_LIMIT = 16


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The number of equal leading items."""
    low, high = 0, min(len(first), len(second))
    while high - low > _SCAN_LIMIT:  # Slices compare in C, so halve before scanning.
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    while low < high and first[low] == second[low]:
        low += 1
    return low


class TreeBuilder:
    """Strands are never split, so a position stays valid as the tree grows."""

    def __init__(self) -> None:
        self._parent: list[int] = []
        self._start: list[int] = []
        self._ids: list[list[int]] = []
        self._scope: list[str] = []
        self._branches: dict[tuple[int, int, int], int] = {}
        self._private_strands: set[int] = set()
        self._spare_blocks = MAX_BLOCKS
        self._next_private_id: dict[str, int] = {}

    def new_scope(self, scope: str) -> Position:
        """The empty prefix of a new space of hash ids."""
        self._parent.append(NO_SEGMENT)
        self._start.append(0)
        self._ids.append([])
        self._scope.append(scope)
        return len(self._ids) - 1, 0

    def extend(self, position: Position, ids: list[int], *, partial: bool = False) -> Position:
        """The position after these further blocks.

        `partial` says that the last block is not full. The next turn will replace it, so it gets a
        strand of its own and leaves the history free to grow.
        """
        strand, depth = position
        done, count = 0, len(ids)
        while done < count:
            known = self._ids[strand]
            at = depth - self._start[strand]
            if at < len(known) and known[at] == ids[done]:
                span = min(len(known) - at, count - done)
                ours, theirs = ids[done : done + span], known[at : at + span]
                if ours != theirs:
                    span = common_length(ours, theirs)
            elif (branch := self._branches.get(key := (strand, depth, ids[done]))) is not None:
                strand = branch
                continue
            else:
                fresh = ids[done : count - partial]
                if fresh and depth and at == len(known):
                    known += fresh
                else:
                    fresh = fresh or ids[done:]
                    strand = self._branches[key] = self._branch(strand, depth, fresh)
                span = len(fresh)
            done += span
            depth += span
        return strand, depth

    def extend_private(self, position: Position, blocks: int) -> Position:
        """The position after further blocks that no other prompt shares."""
        if not blocks:
            return position
        strand, depth = position
        scope = self._scope[strand]
        first = self._next_private_id.get(scope, _FIRST_PRIVATE_ID)
        self._next_private_id[scope] = first + 1
        self._private_strands.add(private := self._branch(strand, depth, [first] * blocks))
        return private, depth + blocks

    def is_private(self, position: Position) -> bool:
        """Whether this prefix ends in blocks from `extend_private`."""
        return position[0] in self._private_strands

    def truncate(self, position: Position, depth: int) -> Position:
        """The position of a prefix's first `depth` blocks, or the prefix itself if it is shorter."""
        strand, available = position
        if depth >= available:
            return position
        while depth <= self._start[strand] and self._parent[strand] != NO_SEGMENT:
            strand = self._parent[strand]
        return strand, depth

    def shared_depth(self, first: Position, second: Position) -> int:
        """The number of equal leading blocks of two positions in one scope."""
        while first[0] != second[0]:
            if first[0] < second[0]:
                first, second = second, first
            first = self._parent[first[0]], self._start[first[0]]
        return min(first[1], second[1])

    def path(self, position: Position) -> list[Span]:
        """As in a packed tree, with strands for segments, for a tree that never stops growing."""
        spans = []
        strand, depth = position
        while depth:
            spans.append((strand, self._start[strand], depth))
            strand, depth = self._parent[strand], self._start[strand]
        return spans[::-1]

    def ids_along(self, positions: Sequence[Position]) -> set[int]:
        """Every hash id in these prefixes."""
        reached: dict[int, int] = {}
        for strand, depth in positions:
            while depth > reached.get(strand, 0):
                reached[strand] = depth
                strand, depth = self._parent[strand], self._start[strand]
        return {i for strand, depth in reached.items() for i in self._ids[strand][: depth - self._start[strand]]}

    def _branch(self, strand: int, depth: int, ids: list[int]) -> int:
        self._spare_blocks -= len(ids)
        if self._spare_blocks < 0:
            raise InputError(
                f"The prompts have over {MAX_BLOCKS:,} distinct blocks. Check the lengths, or split the trace."
            )
        self._parent.append(strand)
        self._start.append(depth)
        self._ids.append(ids)
        self._scope.append(self._scope[strand])
        return len(self._ids) - 1

    def pack(self, block_tokens: int, prompts: Sequence[Position]) -> PrefixTree:
        """The tree of these prompts, each at least one block long. The builder takes no more ids."""
        self._branches.clear()
        depths = [depth for _, depth in prompts]
        tree = PrefixTree(block_tokens, leaf=array("q", [0]) * len(depths), depth=array("q", depths))
        # For each strand: the depth up to which each segment claimed it, then that segment, and so on.
        claims: list[list[tuple[int, int]] | None] = [None] * len(self._ids)
        strand_parent, strand_start, strand_ids = self._parent, self._start, self._ids
        for index in sorted(range(len(depths)), key=depths.__getitem__, reverse=True):
            strand, depth = prompts[index]
            segment = len(tree.parent)
            unclaimed: list[int] = []
            parent = NO_SEGMENT
            while depth:
                start, claimed = strand_start[strand], claims[strand]
                if claimed is None:
                    claims[strand] = [(depth, segment)]
                    unclaimed[:0] = strand_ids[strand][: depth - start]
                    strand, depth = strand_parent[strand], start
                    continue
                reached, parent = claimed[-1]
                if depth > reached:
                    claimed.append((depth, segment))
                    unclaimed[:0] = strand_ids[strand][reached - start : depth - start]
                    depth = reached
                else:
                    parent = claimed[bisect_left(claimed, (depth,))][1]
                break
            if not unclaimed:
                tree.leaf[index] = parent
                continue
            tree.leaf[index] = segment
            tree.parent.append(parent)
            tree.start.append(depth)
            tree.end.append(depth + len(unclaimed))
            tree.id_offset.append(len(tree.ids))
            tree.scope.append(self._scope[strand])
            tree.ids.fromlist(unclaimed)
        return tree


def resample(tree: PrefixTree, block_tokens: int, scale: Fraction, prompt_tokens: Sequence[int]) -> PrefixTree:
    """The same sharing, stretched by `scale`, in blocks of another size, for prompts of these lengths.

    A new block takes the id of the old block in which it ends, so prompts part no later than they did.
    """
    new_blocks, old_blocks = (scale * tree.block_tokens / block_tokens).as_integer_ratio()
    builder = TreeBuilder()
    roots = {scope: builder.new_scope(scope) for scope in dict.fromkeys(tree.scope)}
    tips: list[Position] = []
    for segment, (parent, start, end) in enumerate(zip(tree.parent, tree.start, tree.end, strict=True)):
        first, stop = start * new_blocks // old_blocks, end * new_blocks // old_blocks
        fork = roots[tree.scope[segment]] if parent == NO_SEGMENT else builder.truncate(tips[parent], first)
        old_ids = tree.hash_ids(segment, start, end)
        ids = [old_ids[((block + 1) * old_blocks - 1) // new_blocks - start] for block in range(first, stop)]
        tips.append(builder.extend(fork, ids))
    prompts = []
    for leaf, depth, tokens in zip(tree.leaf, tree.depth, prompt_tokens, strict=True):
        wanted = -(-tokens // block_tokens)
        position = builder.truncate(tips[leaf], min(wanted, depth * new_blocks // old_blocks))
        rounding = list(tree.hash_ids(leaf, depth - 1, depth)) * (wanted - position[1])
        prompts.append(builder.extend(position, rounding, partial=True))
    return builder.pack(block_tokens, prompts)
