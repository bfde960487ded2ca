"""The limits that a run or a point of a sweep is judged by."""

import attrs

from dagreplay.support.display import format_duration, format_ms
from graphcore.declaring import declared
from graphcore.errors import InputError, require_amount
from graphcore.wording import option
from sim.config import Recorded
from sim.scenario import Scenario


def _require_share(name: str, share: float) -> None:
    if not 0 < share <= 1:
        raise InputError(f"{name} is a share above 0 and up to 1, such as 0.99, not {share}.")


@attrs.frozen(kw_only=True)
class Targets:
    """Limits that requests and plays should keep to."""

    ttft_ms: float | None = declared("Target for the time to first token.", check=require_amount)
    itl_ms: float | None = declared("Target for the time between tokens.", check=require_amount)
    play_time_s: float | None = declared("Target for a whole play.", check=require_amount)
    attainment: float = declared(
        "The share of requests, and of plays, that must meet the targets.", 0.9, check=_require_share
    )

    def __bool__(self) -> bool:
        return bool(self.ttft_ms or self.itl_ms or self.play_time_s)

    def require_measurable(self, scenario: Scenario) -> None:
        if isinstance(scenario.config, Recorded) and (self.ttft_ms or self.itl_ms):
            raise InputError(f"The recorded model has no token times. Use {option('play_time_s')}, or another model.")

    def __str__(self) -> str:
        limits = [
            f"{label} {show(limit)}"
            for label, limit, show in (
                ("TTFT", self.ttft_ms, format_ms),
                ("ITL", self.itl_ms, format_ms),
                ("play time", self.play_time_s, format_duration),
            )
            if limit
        ]
        return f"{', '.join(limits)} for {100 * self.attainment:g}%"
