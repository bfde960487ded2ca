"""How conversations grow, turn by turn: the lengths of their prompts and replies, and what each prompt keeps."""

import attrs
import numpy as np

from dagreplay.traces.generating.distribution import distribution
from dagreplay.traces.generating.draws import Counts, Draws, Mask, rounded
from graphcore.errors import InputError
from graphcore.limits import MAX_TOKENS
from graphcore.wording import option

NO_SOURCE = -1


@attrs.frozen
class Openings:
    """An entry for each session."""

    turns: Counts
    prompt_tokens: Counts
    system_tokens: Counts
    """No compaction touches these."""
    source: Counts
    """The request whose prompt its first prompt begins with, or `NO_SOURCE`."""
    kept_tokens: Counts
    """How much of that prompt."""

    @property
    def first_turns(self) -> Counts:
        return np.cumsum(self.turns) - self.turns


@attrs.frozen
class Histories:
    """An entry for each request, session after session."""

    prompt_tokens: Counts
    output_tokens: Counts
    source: Counts
    kept_tokens: Counts
    reply_tokens: Counts


def grow(draws: Draws, openings: Openings, first_number: int) -> Histories:
    """`first_number` is the number of these sessions' first request among all."""
    profile, count, firsts = draws.profile, int(openings.turns.sum()), openings.first_turns
    goes_on = np.ones(count, bool)
    goes_on[firsts] = False
    later = np.flatnonzero(goes_on)
    growth = np.zeros(count, np.int64)
    session_turns = np.repeat(openings.turns, openings.turns - 1)
    growth[later] = _within_limit(rounded(draws.following("growth_tokens", session_turns, profile.growth_correlation)))

    def grown(outputs: Counts) -> tuple[Counts, Counts, Mask]:
        replies = rounded(np.roll(_within_limit(outputs), 1) * profile.reply_share) * goes_on
        return replies, *_prompts(Draws(profile), openings, growth + replies)

    outputs = rounded(draws.values("output_tokens", count), 1)
    replies, prompts, compacted = grown(outputs)
    # Growth and replies follow the prompts, and lengthen them in turn. So the prompts are worked out again after each,
    # with a new `Draws` that repeats the draws for compaction.
    if profile.long_growth_correlation and later.size:
        growth[later] = draws.leaning("long_growth_correlation", growth[later], prompts[later - 1])
        replies, prompts, compacted = grown(outputs)
    if profile.output_correlation:
        outputs = rounded(draws.following("output_tokens", prompts, profile.output_correlation), 1)
        replies, prompts, compacted = grown(outputs)

    previous = np.roll(_within_limit(prompts), 1)
    kept = previous.copy()
    ordinary = np.flatnonzero(goes_on & ~compacted)
    kept[ordinary] -= rounded(draws.values("redone_tokens", len(ordinary)))
    rewritten = compacted.copy()
    rewritten[ordinary] = _rewrites(draws, prompts[ordinary])
    system = np.repeat(openings.system_tokens, openings.turns)
    kept[rewritten] = system[rewritten] + rounded(draws.values("kept_tokens", int(rewritten.sum())))
    kept = np.minimum(np.maximum(kept, system), np.minimum(previous, prompts))
    repeats = goes_on & ~rewritten & (kept == previous)
    repeats[repeats] = draws.chosen("cached_reply_chance", replies[repeats])
    source = np.arange(count) + first_number - 1
    source[firsts], kept[firsts] = openings.source, openings.kept_tokens
    return Histories(prompts, outputs, source, kept, replies * repeats)


def _rewrites(draws: Draws, prompts: Counts) -> Mask:
    if not distribution(draws.profile.rewrite_at_tokens).high:
        return draws.chosen("rewrite_chance", prompts)
    return draws.nearest("rewrite_at_tokens", prompts, round(len(prompts) * draws.profile.rewrite_chance))


def _within_limit(tokens: Counts) -> Counts:
    if tokens.max(initial=0) > MAX_TOKENS:
        raise InputError(
            f"The profile makes a prompt or a reply of over {MAX_TOKENS:,} tokens. "
            f"Give the lengths a max, or set {option('compact_at_tokens')}."
        )
    return tokens


def _prompts(draws: Draws, openings: Openings, steps: Counts) -> tuple[Counts, Mask]:
    """Each prompt's length, and whether it follows a compaction. `steps` has what each would add to the one before.

    A *stretch* runs from a session's start, or a compaction, to the next. Each round ends one stretch of every session.
    """
    added = np.cumsum(steps)
    starts, bases, systems = openings.first_turns, _within_limit(openings.prompt_tokens), openings.system_tokens
    ends = starts + openings.turns
    base_at = np.zeros(len(steps), np.int64)
    base_at[starts] = bases
    compacted = np.zeros(len(steps), bool)
    compacts = distribution(draws.profile.compact_at_tokens).high > 0
    while compacts and (going := starts + 1 < ends).any():
        starts, bases, systems, ends = starts[going], bases[going], systems[going], ends[going]
        # A high threshold matters only to a history that could reach it, so those get their share of them and no more.
        reach = bases + added[ends - 1] - added[starts]
        room = rounded(draws.above("compact_at_tokens", bases, reach)) - bases
        stops = np.maximum(starts + 1, np.searchsorted(added, added[starts] + room, "right"))
        hit = stops < ends
        reached = bases[hit] + added[stops[hit] - 1] - added[starts[hit]]
        starts, systems, ends = stops[hit], systems[hit], ends[hit]
        shares = np.minimum(1, draws.values("compact_to_share", len(starts)))
        left = np.minimum(reached * shares, draws.profile.compact_to_max_tokens or np.inf)
        base_at[starts] = bases = np.maximum(rounded(left), systems + 1)
        compacted[starts] = True
    stretch_start = np.maximum.accumulate(np.arange(len(steps)) * (base_at > 0))
    return base_at[stretch_start] + added - added[stretch_start], compacted
