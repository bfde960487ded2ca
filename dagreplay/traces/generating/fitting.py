"""Fits a profile to a trace. It takes nothing from the trace but counts, lengths and times."""

from bisect import bisect_left
from typing import Any

import numpy as np
from scipy.special import ndtri

from dagreplay.traces.generating.distribution import Floats
from dagreplay.traces.generating.draws import Counts, Mask, standard_squares, tied
from dagreplay.traces.generating.measuring import Measured
from dagreplay.traces.generating.percentiles import described, short
from dagreplay.traces.generating.profile import Profile

_SHARED_BY_ALL = 0.1
"""The system prompt is what all but this share of the plays open with."""
_COMPACTED_UNDER = 0.9
_FEWEST_FOR_A_CORRELATION = 8
_GRID = (np.arange(20_000) + 0.5) / 20_000

Keys = dict[str, Any]


def fit_profile(trace: Measured) -> Profile:
    """A key that the trace says nothing of keeps its default, and has no effect unless another is changed."""
    roots = trace.first_turns[trace.is_main]
    shared = trace.seen_tokens[roots[1:]]
    system = int(np.quantile(shared, _SHARED_BY_ALL, method="higher")) if shared.size else 0
    keys = _plays(trace, system) | _pauses(trace) | _subagents(trace)
    systems = np.where(trace.is_main, system, keys.get("subagent_system_prompt_tokens", system))
    keys |= _turns(trace, np.repeat(systems, trace.turns))
    return Profile(plays=len(roots), block_tokens=trace.block_tokens, system_prompt_tokens=system, **keys)


def _correlation(first: Floats | Counts, second: Floats | Counts) -> float:
    """The one with which draws of these two have the same mean product as they do.

    Load is made of such products: a first prompt is sent as often as its session has turns, and a prompt is held in
    memory for as long as its reply takes. A correlation of ranks would miss that the very longest prompts, say,
    belong to short sessions.
    """
    if len(first) < _FEWEST_FOR_A_CORRELATION or not (np.ptp(first) and np.ptp(second)):
        return 0.0
    leader, follower = np.sort(first)[(_GRID * len(first)).astype(int)].astype(float), np.sort(second).astype(float)
    wanted = np.mean(first * second.astype(float)) / (first.mean() * second.mean())
    low, high = -1.0, 1.0
    while high - low > 0.005:
        middle = (low + high) / 2
        drawn = follower[(tied(_GRID, middle, 0) * len(second)).astype(int)]
        low, high = (middle, high) if np.mean(leader * drawn) < wanted * leader.mean() * drawn.mean() else (low, middle)
    return round((low + high) / 2, 2) + 0.0  # Never -0.0.


def _long_correlation(lengths: Counts, growth: Counts) -> float:
    """That of the squared lengths with the growth's normal scores.

    Prefill costs growth x length, so the slowest turns are those of the few longest histories. Squares give those the
    weight that ranks would not, and scores keep one huge tool result from deciding it.
    """
    if len(growth) < _FEWEST_FOR_A_CORRELATION:
        return 0.0
    ranked = np.sort(growth)
    shares = (np.searchsorted(ranked, growth) + np.searchsorted(ranked, growth, "right")) / (2 * len(growth))
    return round(float(np.mean(standard_squares(lengths) * ndtri(shares))), 2) + 0.0


def _described(**samples: Floats | Counts) -> Keys:
    return {key: described(sample) for key, sample in samples.items() if sample.size}


def _chance(happened: Mask, occasions: int | None = None) -> float:
    return short(min(1, int(happened.sum()) / max(1, happened.size if occasions is None else occasions)))


def _plays(trace: Measured, system: int) -> Keys:
    roots, turns = trace.first_turns[trace.is_main], trace.turns[trace.is_main]
    prompts, seen = trace.prompt_tokens[roots], trace.seen_tokens[roots]
    revisits = seen > system
    return {
        "turns_correlation": _correlation(prompts, turns),
        "revisit_chance": _chance(revisits[1:]),
        "revisit_correlation": _correlation(seen[revisits], (prompts - seen)[revisits]),
        **_described(
            arrival_gap_s=np.diff(trace.arrival_s),
            turns=turns,
            task_tokens=np.maximum(0, prompts - system)[~revisits],
            revisit_plays_back=trace.plays_back[roots][revisits],
            revisit_kept_tokens=(seen - system)[revisits],
            revisit_task_tokens=(prompts - seen)[revisits],
        ),
    }


def _pauses(trace: Measured) -> Keys:
    waits, main_turns = trace.waits, int((trace.turns[trace.is_main] - 1).sum())
    thinks = waits & trace.thinks & (main_turns > 0)
    # By rank, or else the product would be that of the one night on which a person went home.
    ranks = np.searchsorted(np.sort(trace.pause_s[waits]), trace.pause_s[waits])
    return {
        "think_chance": _chance(thinks, main_turns),
        "pause_correlation": _correlation(trace.prompt_tokens[waits], ranks),
        **_described(tool_s=trace.pause_s[waits & ~thinks], think_s=trace.pause_s[thinks]),
    }


def _subagents(trace: Measured) -> Keys:
    if trace.is_main.all():
        return {"subagent_chance": 0}
    firsts, parents = trace.first_turns[~trace.is_main], trace.parent_tokens[~trace.is_main]
    prompts, seen = trace.prompt_tokens[firsts], trace.seen_tokens[firsts]
    forks = (parents > 0) & (seen > _COMPACTED_UNDER * parents) & (seen < parents / _COMPACTED_UNDER)
    # A main turn starts one group at most. Where there are more, as with nested subagents, groups grow to hold them.
    groups = min(len(trace.fan_out), main_turns := int(trace.turns[trace.is_main].sum()))
    keys = {
        "subagent_chance": short(groups / main_turns),
        "background_chance": _chance(trace.in_background),
        "fork_chance": _chance(forks),
        "fan_out": described(
            trace.fan_out if groups == len(trace.fan_out) else trace.fan_out * len(trace.fan_out) / groups
        ),
        "subagent_turns": described(trace.turns[~trace.is_main]),
        "subagent_turns_correlation": _correlation(prompts, trace.turns[~trace.is_main]),
    }
    if not forks.all():
        keys["subagent_system_prompt_tokens"] = system = int(np.quantile(seen[~forks], 0.5, method="higher"))
        keys["subagent_task_tokens"] = described(np.maximum(0, prompts[~forks] - system))
    return keys


def _turns(trace: Measured, systems: Counts) -> Keys:
    later = np.setdiff1d(np.arange(len(trace.prompt_tokens)), trace.first_turns, assume_unique=True)
    before, now, seen = trace.prompt_tokens[later - 1], trace.prompt_tokens[later], trace.seen_tokens[later]
    compacted = (now < _COMPACTED_UNDER * before) & (before - now > trace.block_tokens)
    lost = np.maximum(0, before - before % trace.block_tokens - seen)
    rewritten = compacted | (2 * lost > before)
    growth, replies = np.maximum(0, now - before)[~compacted], trace.output_tokens[later - 1][~compacted]
    stayed = np.minimum(replies, growth)
    return {
        "output_correlation": _correlation(trace.prompt_tokens, trace.output_tokens),
        "growth_correlation": _correlation(np.repeat(trace.turns, trace.turns - 1)[~compacted], growth - stayed),
        "long_growth_correlation": _long_correlation(before[~compacted], growth - stayed),
        "reply_share": short(stayed.sum() / replies.sum()) if replies.any() else 1,
        "cached_reply_chance": _chance(trace.reply_tokens[later][~rewritten & (lost == 0)] > 0),
        "rewrite_chance": _chance(rewritten[~compacted]),
        "compact_at_tokens": described(_thresholds(trace, later[compacted]) + _headroom(growth))
        if compacted.any()
        else 0,
        # Without it, a history longer than any that was compacted would leave a cold prompt longer than any seen.
        "compact_to_max_tokens": int(short(now[compacted].max(initial=0))),
        **_described(
            output_tokens=trace.output_tokens,
            growth_tokens=growth - stayed,
            redone_tokens=lost[~rewritten],
            compact_to_share=(now / before)[compacted],
            rewrite_at_tokens=now[rewritten & ~compacted],
            kept_tokens=np.maximum(0, seen - systems[later])[rewritten],
        ),
    }


def _headroom(growth: Counts) -> int:
    """The median of how far under a limit a history stops, if it takes every one of these steps that fits."""
    longest = int(growth.max(initial=0))
    return bisect_left(range(longest), growth.sum() / 2, key=lambda room: np.minimum(growth, room).sum())


def _thresholds(trace: Measured, compactions: Counts) -> Counts:
    """A sample of the lengths at which histories are compacted.

    The lengths seen at compactions would mislead: a session that ends first hides its threshold, and one that starts
    long says nothing of shorter ones. So this is the Nelson-Aalen estimate, in which each compaction counts against
    all histories that grew through that length. What outlasts them all is put at the longest prompt.
    """
    prompts = trace.prompt_tokens
    starts = np.union1d(trace.first_turns, compactions)
    entered, left = np.sort(np.minimum.reduceat(prompts, starts)), np.sort(np.maximum.reduceat(prompts, starts))
    lengths = np.sort(prompts[compactions - 1])
    at_risk = np.searchsorted(entered, lengths, "right") - np.searchsorted(left, lengths)
    compacted_by = 1 - np.exp(-np.cumsum(1 / at_risk))
    return np.append(lengths, prompts.max())[np.searchsorted(compacted_by, _GRID)]
