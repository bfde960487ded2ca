"""What both drivers take, and what they give back."""

from typing import Any, Literal

import attrs

from graphcore.declaring import declared
from graphcore.errors import InputError, require_amount, require_amount_or_zero, require_count
from graphcore.limits import MAX_TIME_NS
from graphcore.units import NS_PER_S, s_to_ns
from graphcore.window import Window
from graphcore.wording import option

OnError = Literal["stop-play", "abort", "continue"]
DURATION_REACHED = "reached its duration"
DEFAULT_WINDOW_S = 600
_LONGEST_WARMUP_S = 120
_SHORTEST_GRACE_S, _LONGEST_GRACE_S = 30, 600
_LOWEST_RATE = 1e-6


def _require_seed(name: str, seed: int | None) -> None:
    if seed is not None and not (hasattr(seed, "__index__") and abs(seed) < 2**31):
        raise InputError(f"{name} must be a whole number of at most nine digits, not {seed!r}.")


def seed_option() -> Any:
    """One option, which both the trace options and the replay options read."""
    return declared(
        "Chooses the sample, the order of steady plays and the arrivals. By default 0.", check=_require_seed
    )


def _require_rate(name: str, rate: float | None) -> None:
    require_amount(name, rate)
    if rate is not None and rate < _LOWEST_RATE:
        raise InputError(f"{name} counts plays a second, and must be at least {_LOWEST_RATE:f}, not {rate!r}.")


@attrs.frozen(kw_only=True)
class ReplayOptions:
    """How plays are admitted and how a run ends."""

    lanes: int | None = declared(
        "Run N plays at a time. By default each play starts at its recorded time.", check=require_count
    )
    rate: float | None = declared("Start R plays a second, at random moments.", check=_require_rate)
    steady: bool = declared(
        "Measure a steady state: plays recur, and the run starts in their middle, with a warm cache.", False
    )
    duration_s: float | None = declared(
        f"Cancel all that is left this long after the origin. In a steady run, the window: {DEFAULT_WINDOW_S} s.",
        check=require_amount,
    )
    warmup_s: float | None = declared(
        f"The steady load before the window. By default as long as the window, up to {_LONGEST_WARMUP_S} s.",
        check=require_amount_or_zero,
    )
    grace_s: float | None = declared(
        "How long after the window to wait for what started in it. "
        f"By default twice the window, from {_SHORTEST_GRACE_S} to {_LONGEST_GRACE_S} s.",
        check=require_amount_or_zero,
    )
    seed: int | None = seed_option()
    on_error: OnError = declared(
        "After a failure: skip the rest of that play, cancel the run, or carry on.", "stop-play"
    )
    awaits_plays: bool = False
    """Whether a steady load stays on for the plays that started in the window, as a target for play time needs."""

    def __attrs_post_init__(self) -> None:
        if self.lanes and self.rate:
            raise InputError(f"{option('lanes')} and {option('rate')} both set the load. Keep one.")

    def settled(self, play_time_s: float | None = None) -> "ReplayOptions":
        """Checked as a whole, and with the defaults of a steady run filled in. `play_time_s` is its target."""
        if not self.steady:
            if lone := next((name for name in ("warmup_s", "grace_s") if getattr(self, name) is not None), None):
                raise InputError(f"{option(lone)} is part of a steady run. Add {option('steady')}, or leave it out.")
            return self
        if not (self.lanes or self.rate):
            raise InputError(f"{option('steady')} needs a load. Add {option('lanes')} or {option('rate')}.")
        window_s = self.duration_s or DEFAULT_WINDOW_S
        warmup_s = min(window_s, _LONGEST_WARMUP_S) if self.warmup_s is None else self.warmup_s
        usual_grace_s = max(min(2 * window_s, _LONGEST_GRACE_S), _SHORTEST_GRACE_S, play_time_s or 0)
        grace_s = usual_grace_s if self.grace_s is None else self.grace_s
        if (warmup_s + window_s + grace_s) * NS_PER_S > MAX_TIME_NS:
            raise InputError(f"The steady run would last over a century. Shorten {option('duration_s')} or the others.")
        return attrs.evolve(
            self, duration_s=window_s, warmup_s=warmup_s, grace_s=grace_s, awaits_plays=play_time_s is not None
        )

    def window_after(self, primed_ns: int) -> Window:
        start_ns = primed_ns + s_to_ns(self.warmup_s or 0)
        end_ns = start_ns + s_to_ns(self.duration_s or 0)
        return Window(start_ns, end_ns, end_ns + s_to_ns(self.grace_s or 0), self.awaits_plays)

    @property
    def cut_off_s(self) -> float | None:
        """After the origin. A steady run ends by its window."""
        return None if self.steady else self.duration_s


@attrs.frozen
class CutOff:
    reason: str
    at_perf_ns: int
    planned: bool = False
    """The run reached its duration, and was not stopped by a signal or a failure."""


@attrs.frozen
class Ending:
    """What a run's records do not say about it."""

    cut_off: CutOff | None = None
    rejected_notices: int = 0
    client_stall_ns: int = 0
    """How long the process that keeps time was not running, in all."""
    window: Window | None = None
