"""Draws every number of a trace: its sessions, how they hang together, and their pauses."""

from itertools import product

import attrs
import numpy as np

from dagreplay.traces.generating.distribution import Floats
from dagreplay.traces.generating.draws import Counts, Draws, Mask, rounded
from dagreplay.traces.generating.histories import NO_SOURCE, Histories, Openings, grow
from dagreplay.traces.generating.profile import Profile
from graphcore.errors import InputError
from graphcore.limits import MAX_REQUESTS, MAX_TIME_NS
from graphcore.units import NS_PER_S
from graphcore.wording import option

_SOURCES_TRIED = 400


@attrs.frozen
class Plan:
    """Requests are numbered through the main sessions, play after play, and then through the subagents."""

    # An entry for each play.
    arrival_ns: Counts
    turns: Counts
    # For each subagent.
    subagent_turns: Counts
    spawned_by: Counts
    in_background: Mask
    # For each request.
    histories: Histories
    pause_ns: Counts
    thinks: Mask


def draw_plan(profile: Profile) -> Plan:
    draws = Draws(profile)
    mains = _main_sessions(draws)
    main = grow(draws, mains, 0)
    spawning = np.flatnonzero(draws.chosen("subagent_chance", main.prompt_tokens))
    fan_outs = _request_counts(draws.values("fan_out", len(spawning)))
    spawned_by = np.repeat(spawning, fan_outs)
    subagents = _subagents(draws, mains, main, spawned_by)
    parts = attrs.astuple(main, recurse=False), attrs.astuple(grow(draws, subagents, len(main.source)), recurse=False)
    histories = Histories(*map(np.concatenate, zip(*parts, strict=True)))
    gaps_s = np.concatenate([[0], draws.values("arrival_gap_s", profile.plays - 1)])
    return Plan(
        _whole_ns(np.cumsum(gaps_s)),
        mains.turns,
        subagents.turns,
        spawned_by,
        np.repeat(draws.chosen("background_chance", spawning), fan_outs),
        histories,
        *_pauses(draws, mains, histories.prompt_tokens),
    )


def _request_counts(drawn: Floats, earlier: int = 0) -> Counts:
    if earlier + np.maximum(drawn, 1).sum() > MAX_REQUESTS:
        raise InputError(f"The profile makes over {MAX_REQUESTS:,} requests. Use fewer {option('plays')} or turns.")
    return rounded(drawn, 1)


def _whole_ns(times_s: Floats) -> Counts:
    """To the microsecond, which a trace file's milliseconds hold exactly."""
    if times_s.max() * NS_PER_S > MAX_TIME_NS:
        raise InputError("The profile makes a pause or an arrival too long to count. Give the times a max.")
    return rounded(times_s * 1e6) * 1000


def _main_sessions(draws: Draws) -> Openings:
    profile = draws.profile
    system = np.full(profile.plays, profile.system_prompt_tokens)
    revisits = np.concatenate([[False], draws.chosen("revisit_chance", np.arange(1, profile.plays))])
    count = int(revisits.sum())
    kept, added = system.copy(), np.empty_like(system)
    kept[revisits] += rounded(draws.values("revisit_kept_tokens", count))
    added[revisits] = rounded(draws.following("revisit_task_tokens", kept[revisits], profile.revisit_correlation))
    added[~revisits] = rounded(draws.values("task_tokens", profile.plays - count))
    prompts = np.maximum(1, kept + added)
    source_play = np.zeros(profile.plays, np.int64)
    source_play[revisits] = _revisited(draws, np.flatnonzero(revisits), kept[revisits], prompts)
    turns = _request_counts(draws.following("turns", prompts, profile.turns_correlation))
    source = (np.cumsum(turns) - turns)[source_play]
    source[0] = NO_SOURCE
    return Openings(turns, prompts, system, source, kept)


def _revisited(draws: Draws, plays: Counts, kept: Counts, prompts: Counts) -> Counts:
    """For each of these plays, an earlier one about as far back as was drawn, whose first prompt is long enough.

    A play is revisited once if that can be, and for most of its prompt. Otherwise the few long prompts would be
    revisited over and over, and stay in any cache.
    """
    aims = np.maximum(0, plays - rounded(draws.values("revisit_plays_back", len(plays)), 1))
    is_longest_yet = prompts == np.maximum.accumulate(prompts)
    found: Counts = np.maximum.accumulate(np.arange(len(prompts)) * is_longest_yet)[plays - 1]  # If none is near.
    unmet, is_free = np.arange(len(plays)), np.ones(len(prompts), bool)
    for choosy, attempt in product((True, False), range(_SOURCES_TRIED)):
        tried = np.clip(aims[unmet] + (attempt + 1) // 2 * (-1) ** attempt, 0, plays[unmet] - 1)
        fits = prompts[tried] >= kept[unmet]
        if choosy:
            fits &= is_free[tried] & (prompts[tried] <= 2 * kept[unmet])
        found[unmet[fits]], is_free[tried[fits]] = tried[fits], False
        if not (unmet := unmet[~fits]).size:
            break
    return found


def _subagents(draws: Draws, mains: Openings, main: Histories, spawned_by: Counts) -> Openings:
    profile, main_requests = draws.profile, len(main.source)
    kept, source = main.prompt_tokens[spawned_by], spawned_by.copy()
    forks = draws.chosen("fork_chance", kept)
    fresh = np.flatnonzero(~forks)
    added = np.empty_like(kept)
    added[forks] = rounded(draws.values("growth_tokens", int(forks.sum())))
    added[fresh] = rounded(draws.values("subagent_task_tokens", len(fresh)))
    kept[fresh] = profile.subagent_system_prompt_tokens
    prompts = np.maximum(1, kept + added)
    drawn = draws.following("subagent_turns", prompts, profile.subagent_turns_correlation)
    turns = _request_counts(drawn, main_requests)
    # Plays with no system prompt in common share nothing, so then each has its own for subagents too.
    group = np.searchsorted(mains.first_turns, spawned_by[fresh], "right") * (not profile.system_prompt_tokens)
    eldest = fresh[np.searchsorted(group, group)]
    source[fresh] = np.where(eldest == fresh, NO_SOURCE, main_requests + (np.cumsum(turns) - turns)[eldest])
    system = np.where(forks, profile.system_prompt_tokens, profile.subagent_system_prompt_tokens)
    return Openings(turns, prompts, system, source, kept)


def _pauses(draws: Draws, mains: Openings, prompts: Counts) -> tuple[Counts, Mask]:
    """The pause before each request, and whether a person fills it."""
    waits = np.ones(len(prompts), bool)
    waits[mains.first_turns] = False
    main_turns = np.flatnonzero(waits[: mains.turns.sum()])
    thinks = np.zeros_like(waits)
    thinks[main_turns] = draws.chosen("think_chance", prompts[main_turns])
    pauses_s = np.zeros(len(prompts))
    for key, among in (("think_s", thinks), ("tool_s", waits & ~thinks)):
        pauses_s[among] = draws.following(key, prompts[among], draws.profile.pause_correlation)
    return _whole_ns(pauses_s), thinks
