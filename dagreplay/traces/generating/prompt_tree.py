"""Lays generated prompts out as a prefix tree, from their lengths alone.

It is the tree that `TreeBuilder` packs from the same prompts' hash ids, so a trace equals what its file reads back as.
Going through the ids would take several times as long as all the rest of generating.

A request's *run* is the whole blocks that it is the first to have. Runs are cut into *pieces* wherever another run, or
a prompt, leaves them. A partial last block belongs to no run, since no other prompt has it.
"""

from array import array

import numpy as np

from dagreplay.traces.generating.draws import Counts
from dagreplay.traces.generating.histories import NO_SOURCE, Histories
from graphcore.errors import InputError
from graphcore.limits import MAX_BLOCKS
from graphcore.prefix_tree import NO_SEGMENT, PrefixTree
from graphcore.wording import option

_NO_PIECE = -1


def prompt_tree(histories: Histories, order: Counts, block_tokens: int, scope: str) -> PrefixTree:
    """`order` has the requests' numbers in the order of the graph."""
    whole, rest = np.divmod(histories.prompt_tokens, block_tokens)
    depth = whole + (rest > 0)
    kept = np.minimum(histories.kept_tokens // block_tokens, whole[histories.source]) * (histories.source != NO_SOURCE)
    if (blocks := int((depth - kept).sum())) > MAX_BLOCKS:
        raise InputError(
            f"The profile makes over {MAX_BLOCKS:,} distinct blocks of {block_tokens} tokens. "
            f"Use larger {option('block_tokens')}, or fewer {option('plays')}."
        )
    piece_start, piece_parent, last_piece = _pieces(histories.source, kept, whole)

    # From here on, prompts go by rank. The longest come first, and each piece goes to the first that has it.
    ranked = order[np.argsort(-depth[order], kind="stable")]
    owner = _owners(piece_parent, last_piece[ranked])
    start, follows = whole[ranked], owner[last_piece[ranked]]
    tops = np.flatnonzero(owner[:-1] != owner[piece_parent])
    start[owner[tops]], follows[owner[tops]] = piece_start[tops], owner[piece_parent[tops]]
    end = depth[ranked]
    has_segment = start < end
    segment = np.append(np.cumsum(has_segment) - 1, NO_SEGMENT)
    leaf = np.empty_like(ranked)
    leaf[ranked] = np.where(has_segment, segment[:-1], segment[follows])
    lengths = (end - start)[has_segment]
    columns = segment[follows][has_segment], start[has_segment], end[has_segment], np.cumsum(lengths) - lengths
    parents, starts, ends, offsets, leaves, depths = (
        array("q", c.tobytes()) for c in (*columns, leaf[order], depth[order])
    )
    (ids := array("Q")).frombytes(np.arange(blocks, dtype=np.uint64).view(np.uint8).data)
    return PrefixTree(block_tokens, parents, starts, ends, offsets, [scope] * len(lengths), ids, leaves, depths)


def _pieces(source: Counts, kept: Counts, whole: Counts) -> tuple[Counts, Counts, Counts]:
    """Each piece's starting depth and its parent, which comes before it; and each request's last piece."""
    kept_blocks, holders = kept.tolist(), source.tolist()
    for number, wanted in enumerate(kept_blocks):  # Finds the request whose run has the last block that this one keeps.
        holder = holders[number]
        while wanted and kept_blocks[holder] >= wanted:
            holder = holders[holder]
        holders[number] = holder
    # A piece is known by its run and the depth at which it ends, as one number.
    span = int(whole.max()) + 1
    fork_keys, end_keys = np.array(holders) * span + kept, np.arange(len(kept)) * span + whole
    keys = np.sort(np.concatenate([fork_keys[kept > 0], end_keys[whole > kept]]))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    forks_from = np.where(kept > 0, np.searchsorted(keys, fork_keys), _NO_PIECE)
    run, end = np.divmod(keys, span)
    opens_run = np.diff(run, prepend=-1) > 0
    return (
        np.where(opens_run, kept[run], np.roll(end, 1)),
        np.where(opens_run, forks_from[run], np.arange(len(keys)) - 1),
        np.where(whole > kept, np.searchsorted(keys, end_keys), forks_from),
    )


def _owners(piece_parent: Counts, last_pieces: Counts) -> Counts:
    """For each piece, the first rank among the prompts that have it. One more entry, past all ranks, is for none."""
    first = np.full(len(piece_parent) + 1, len(last_pieces))
    np.minimum.at(first, last_pieces, np.arange(len(last_pieces)))
    owners, parents = first.tolist(), piece_parent.tolist()
    for piece in reversed(range(len(parents))):
        if owners[piece] < owners[parents[piece]]:
            owners[parents[piece]] = owners[piece]
    owners[_NO_PIECE] = len(last_pieces)
    return np.array(owners)
