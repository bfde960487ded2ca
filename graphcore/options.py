"""What both drivers take, and what they give back."""

from typing import Literal

import attrs

from graphcore.declaring import declared
from graphcore.errors import require_amount, require_count

OnError = Literal["stop-play", "abort", "continue"]
DURATION_REACHED = "reached its duration"


@attrs.frozen(kw_only=True)
class ReplayOptions:
    """How plays are admitted and how a run ends."""

    lanes: int | None = declared(
        "Run N plays at a time. By default each play starts at its recorded time.", check=require_count
    )
    on_error: OnError = declared(
        "After a failure: skip the rest of that play, cancel the run, or carry on.", "stop-play"
    )
    duration_s: float | None = declared("Cancel all that is left this long after the origin.", check=require_amount)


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
