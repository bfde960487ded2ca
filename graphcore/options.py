"""What both drivers take, and what they give back."""

from typing import Literal, get_args

import attrs

from graphcore.errors import InputError, require_amount, require_count

OnError = Literal["stop-play", "abort", "continue"]
DURATION_REACHED = "reached --duration-s"


@attrs.frozen(kw_only=True)
class ReplayOptions:
    """How plays are admitted and how a run ends.

    Parameters
    ----------
    lanes
        Run N plays at a time. By default each play starts at its recorded time.
    on_error
        After a failure: skip the rest of that play, cancel the run, or carry on.
    duration_s
        Cancel all that is left this long after the origin.
    """

    lanes: int | None = None
    on_error: OnError = "stop-play"
    duration_s: float | None = None

    def __attrs_post_init__(self) -> None:
        require_count("--lanes", self.lanes)
        require_amount("--duration-s", self.duration_s)
        if self.on_error not in get_args(OnError):
            raise InputError(f"--on-error must be one of {', '.join(get_args(OnError))}, not {self.on_error!r}.")


@attrs.frozen
class CutOff:
    reason: str
    at_perf_ns: int


@attrs.frozen
class Ending:
    """What a run's records do not say about it."""

    cut_off: CutOff | None = None
    rejected_notices: int = 0
    client_stall_ns: int = 0
    """How long the process that keeps time was not running, in all."""
