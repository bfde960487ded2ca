"""A profile: everything that decides a generated trace. Each field is a flag, a keyword and a key of the file."""

from numbers import Integral, Real
from typing import Any

import attrs
import numpy as np

from dagreplay.traces.generating.distribution import DistributionLike, distribution
from graphcore.declaring import Check, declared
from graphcore.errors import InputError
from graphcore.limits import MAX_REQUESTS, MAX_TOKENS


def _within(low: int, high: int, *, whole: bool = False) -> Check:
    def check(name: str, value: Any) -> None:
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (is_number and low <= value <= high):
            raise InputError(f"{name} must be a {'whole ' * whole}number from {low} to {high:,}, not {value!r}.")

    return check


def _require_name(name: str, value: object) -> None:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise InputError(f"{name} must be a name, not {value!r}.")


def _require_distribution(name: str, value: DistributionLike) -> None:
    distribution(value, name)


def _require_shares(name: str, value: DistributionLike) -> None:
    if distribution(value, name).at(np.array([0.5]))[0] > 1:
        raise InputError(f"{name} is a share, so it lies between 0 and 1, and cannot be {value!r}.")


def _drawn(help_text: str, default: DistributionLike, check: Check = _require_distribution) -> Any:
    return declared(f"{help_text} [default: {default}]", default, check=check, text_form="text")


def _share(help_text: str, default: float) -> Any:
    return declared(help_text, default, check=_within(0, 1))


def _correlation(between: str) -> Any:
    return declared(f"The correlation, from -1 to 1, of {between}.", 0.0, check=_within(-1, 1))


def _tokens(help_text: str, default: int) -> Any:
    return declared(help_text, default, check=_within(0, MAX_TOKENS, whole=True))


@attrs.frozen(kw_only=True)
class Profile:
    """The defaults sketch a coding agent with a person at the keyboard."""

    plays: int = declared("How many plays to make.", 100, check=_within(1, MAX_REQUESTS, whole=True))
    seed: int = declared("Another seed gives other plays.", 0, check=_within(0, 2**63 - 1, whole=True))
    name: str = declared("Plays are called NAME-0, NAME-1 and so on.", "task", check=_require_name)
    model: str = declared("The model that the requests name.", "generated", check=_require_name)
    block_tokens: int = declared("Tokens for each hash id.", 64, check=_within(1, MAX_TOKENS, whole=True))
    arrival_gap_s: DistributionLike = _drawn("The time from one play's arrival to the next.", "mean=5")

    system_prompt_tokens: int = _tokens("The opening that all plays share.", 12_000)
    task_tokens: DistributionLike = _drawn(
        "What a play's first prompt adds to the system prompt.", "p50=4000,p90=15000,max=100000"
    )
    turns: DistributionLike = _drawn("Requests in a play's main session.", "p50=30,p90=120,max=400")
    turns_correlation: float = _correlation("a play's turns and the length of its first prompt")

    output_tokens: DistributionLike = _drawn("The length of a reply.", "p50=220,p90=800,max=16000")
    output_correlation: float = _correlation("the lengths of a reply and its prompt")
    reply_share: float = _share("The share of a reply that stays in the history.", 1.0)
    cached_reply_chance: float = _share("The chance that a reply's tokens can be cache hits for the next turn.", 0.0)
    growth_tokens: DistributionLike = _drawn(
        "What a turn adds to the history besides the reply, such as tool results.", "p50=350,p90=2800,max=30000"
    )
    growth_correlation: float = _correlation("that growth and the number of turns in the session")
    long_growth_correlation: float = _correlation("that growth and the square of the length of the history")
    redone_tokens: DistributionLike = _drawn("How much of the end of a prompt the next turn words differently.", 0)

    tool_s: DistributionLike = _drawn("The pause before a request, while tools run.", "p50=2,p90=15,max=600")
    think_chance: float = _share("The chance that a turn of the main session waits for a person instead.", 0.12)
    think_s: DistributionLike = _drawn("The pause while a person thinks.", "p50=25,p90=400,max=7200")
    pause_correlation: float = _correlation("a pause and the length of the prompt after it")

    subagent_chance: float = _share("The chance that a turn of the main session starts subagents.", 0.03)
    fan_out: DistributionLike = _drawn("How many subagents start together.", "1..3")
    background_chance: float = _share("The chance that the main session goes on without waiting for them.", 0.2)
    fork_chance: float = _share("The chance that a subagent goes on from its parent's prompt.", 0.0)
    subagent_system_prompt_tokens: int = _tokens("The opening that all other subagents share.", 4000)
    subagent_task_tokens: DistributionLike = _drawn("What their first prompt adds to that opening.", "p50=600,p90=2000")
    subagent_turns: DistributionLike = _drawn("Requests in a subagent's session.", "p50=8,p90=25,max=100")
    subagent_turns_correlation: float = _correlation("a subagent's turns and the length of its first prompt")

    compact_at_tokens: DistributionLike = _drawn("A history that would outgrow this is compacted; 0 is never.", 160_000)
    compact_to_share: DistributionLike = _drawn(
        "The share of a history's length that a compaction leaves.", "0.15..0.3", _require_shares
    )
    compact_to_max_tokens: int = _tokens("The most that a compaction leaves; 0 is no limit.", 0)
    rewrite_chance: float = _share("The chance that a turn changes the early history, and so misses the cache.", 0.0)
    rewrite_at_tokens: DistributionLike = _drawn("The length of a prompt that is such a rewrite; 0 is any.", 0)
    kept_tokens: DistributionLike = _drawn("What a compaction or a rewrite keeps, beyond the system prompt.", 0)

    revisit_chance: float = _share("The chance that a play opens with the prompt of an earlier play.", 0.0)
    revisit_plays_back: DistributionLike = _drawn("About how many plays back a revisit reaches.", "mean=20")
    revisit_kept_tokens: DistributionLike = _drawn(
        "What a revisit keeps of that prompt, beyond the system prompt.", "p50=3000,p90=10000,max=50000"
    )
    revisit_task_tokens: DistributionLike = _drawn("What a revisit adds to what it keeps.", "p50=300,p90=2000")
    revisit_correlation: float = _correlation("what a revisit keeps and what it adds")

    def unused_keys(self) -> set[str]:
        """Those that have no effect, since what they describe never happens."""
        compacts = distribution(self.compact_at_tokens).high > 0
        fresh_subagents = self.subagent_chance and self.fork_chance < 1
        needs = {
            "think_s": self.think_chance,
            "fan_out background_chance fork_chance subagent_turns subagent_turns_correlation": self.subagent_chance,
            "subagent_system_prompt_tokens subagent_task_tokens": fresh_subagents,
            "compact_to_share compact_to_max_tokens": compacts,
            "rewrite_at_tokens": self.rewrite_chance,
            "kept_tokens": compacts or self.rewrite_chance,
            "revisit_plays_back revisit_kept_tokens revisit_task_tokens revisit_correlation": self.revisit_chance,
        }
        return {key for keys, happens in needs.items() if not happens for key in keys.split()}
