"""Splits the calls of one scope into conversations, by which history each one extends."""

from heapq import heappop, heappush

import attrs

from dagreplay.traces.formats.weka.call import EPSILON_S, Call
from graphcore.tree_builder import TreeBuilder

MAX_FORKS = 3000
_PREAMBLE_MAX_OUTPUT = 64
_SEAM_MAX_GAP_S = 3600


class TooTangledError(Exception):
    """Lowering compares every call with every stream, so their number is bounded."""


@attrs.define(eq=False)
class Chain:
    calls: list[Call]
    tail: Call | None = None
    """Its latest call with hash ids."""
    source: Call | None = None
    """The call from whose history it forked."""
    depth: int = 0
    shared_with_latest: int = 0
    """How many ids its tail shares with the latest call that has any."""


def split_streams(scope: list[Call], tree: TreeBuilder) -> list[Chain]:
    """The main stream, then the workers by start."""
    calls = sorted(scope, key=lambda call: call.order)
    preamble = [calls.pop(0)] if _opens_with_preamble(calls, tree) else []
    chains = _mend_seams(_grow_chains(calls, tree), tree)
    for chain in chains:  # A seam may have appended calls that come before the chain's calls without ids.
        chain.calls.sort(key=lambda call: call.order)
    chains.sort(key=lambda chain: chain.calls[0].order)
    chains[0].calls[:0] = preamble
    return chains


def _opens_with_preamble(calls: list[Call], tree: TreeBuilder) -> bool:
    first, *others = calls
    if not others or not first.id_count:
        return False
    if any(tree.shared_depth(first.ids, other.ids) for other in others):
        return False
    if first.output_length <= _PREAMBLE_MAX_OUTPUT:
        return True
    return tree.ids_along([first.ids]).isdisjoint(tree.ids_along([other.ids for other in others]))


def _grow_chains(calls: list[Call], tree: TreeBuilder) -> list[Chain]:
    chains = [Chain([])]
    latest = None
    for call in calls:
        chain = _chain_for(call, latest, chains, tree) if call.id_count and latest else chains[0]
        chain.calls.append(call)
        if call.id_count:
            chain.tail = latest = call
            chain.shared_with_latest = call.id_count
        if len(chains) > MAX_FORKS:
            raise TooTangledError(f"its history forks over {MAX_FORKS:,} times")
    return chains


def _chain_for(call: Call, latest: Call, chains: list[Chain], tree: TreeBuilder) -> Chain:
    extended, extended_ids = None, 0
    source, source_rank = None, (0, 0)
    with_latest = tree.shared_depth(latest.ids, call.ids)
    for chain in chains:  # Oldest first, so only a better one replaces it.
        tail = chain.tail
        assert tail is not None
        # Unless the two leave the latest call at one place, they part where the first of them leaves it.
        if chain.shared_with_latest == with_latest:
            chain.shared_with_latest = tree.shared_depth(tail.ids, call.ids)
        elif chain.shared_with_latest > with_latest:
            chain.shared_with_latest = with_latest
        shared, tail_ids = chain.shared_with_latest, tail.ids[1]
        if shared == tail_ids > extended_ids and tail.model == call.model and tail.ended_by(call):
            extended, extended_ids = chain, tail_ids
        if shared and (shared, tail_ids) > source_rank:
            source, source_rank = tail, (shared, tail_ids)
    if extended:
        return extended
    chains.append(Chain([], source=source, depth=source_rank[0]))
    return chains[-1]


def _mend_seams(chains: list[Chain], tree: TreeBuilder) -> list[Chain]:
    """Rejoins each history that was rewritten, which looks like a fork from a chain that then stops."""
    age = {chain: number for number, chain in enumerate(chains)}
    chain_ending_in = {chain.tail: chain for chain in chains}
    forks: dict[Call, list[Chain]] = {}
    for chain in chains:
        if chain.source:
            forks.setdefault(chain.source, []).append(chain)
    by_name = {call.name: call for chain in chains for call in chain.calls}
    work = sorted(source.name for source in forks)
    while work:
        source = by_name[heappop(work)]
        owner = chain_ending_in.get(source)
        candidates = [fork for fork in forks.get(source, []) if _can_continue(source, fork)]
        if owner is None or not candidates:
            continue
        heir = min(candidates, key=lambda fork: (-fork.depth, fork.calls[0].start_s, age[fork]))
        tail = heir.tail
        assert tail is not None
        owner.calls += heir.calls
        owner.tail = tail
        chain_ending_in[tail] = chain_ending_in.pop(source)
        del age[heir]
        for fork in forks.pop(source):
            first = fork.calls[0]
            if fork is heir or first.start_s + EPSILON_S < tail.start_s:
                continue
            if shared := tree.shared_depth(first.ids, tail.ids):
                fork.source, fork.depth = tail, shared
                forks.setdefault(tail, []).append(fork)
        heappush(work, tail.name)
    return list(age)


def _can_continue(source: Call, fork: Chain) -> bool:
    first = fork.calls[0]
    stale = first.start_s - source.end_s > _SEAM_MAX_GAP_S and 2 * fork.depth < source.id_count
    return first.model == source.model and source.ended_by(first) and not stale
