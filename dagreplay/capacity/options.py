"""What a sweep varies, and the targets that it judges by."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from graphcore.declaring import declared
from graphcore.errors import InputError, require_amount, require_count

Axis = Literal["lanes", "replicas"]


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


@attrs.frozen(kw_only=True)
class SweepOptions:
    """Which points to simulate, and where."""

    vary: Mapping[str, Iterable[Any]] | None = declared(
        "Values to try for lanes, time_scale or a server key. Several keys make a grid.",
        text_form="axes",
        example="lanes=8,16",
    )
    find: Axis | None = declared("Search for the most lanes, or the fewest replicas, that meet the targets.")
    jobs: int | None = declared("How many cores to use. By default, all.", check=require_count)
    ray: str | None = declared("The address of a Ray cluster to spread the points over.")
