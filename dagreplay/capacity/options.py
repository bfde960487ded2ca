"""What a sweep varies, and the targets that it judges by."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from graphcore.declaring import declared
from graphcore.errors import require_count

Axis = Literal["lanes", "replicas", "rate"]


@attrs.frozen(kw_only=True)
class SweepOptions:
    """Which points to try."""

    vary: Mapping[str, Iterable[Any]] | None = declared(
        "Values to try for lanes, rate, seed, a trace option or a server key. Several keys make a grid.",
        text_form="axes",
        example="lanes=8,16",
    )
    find: Axis | None = declared(
        "Search in steady state for the most lanes, the highest rate or the fewest replicas that meet the targets."
    )
    budget_requests: int = declared("How many requests each search may simulate.", 1_000_000, check=require_count)
    budget_windows: int = declared("How many windows each live search may measure.", 24, check=require_count)


@attrs.frozen(kw_only=True)
class CoreOptions:
    """Where to simulate."""

    jobs: int | None = declared("How many cores to use. By default, all.", check=require_count)
    ray: str | None = declared("The address of a Ray cluster to spread the points over.")
