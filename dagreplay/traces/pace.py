"""How long a trace's requests took and what filled the pauses, as far as that can be told without a server."""

from collections.abc import Mapping

from dagreplay.traces.reading import Pause
from graphcore.graph import Request
from graphcore.units import NS_PER_MS

_ASSUMED_TOKEN_NS = 20 * NS_PER_MS


def assumed_duration_ns(request: Request) -> int:
    """The recorded duration, or a guess that is good enough to put requests in order."""
    return _ASSUMED_TOKEN_NS * (1 + request.output_length) if request.recorded_ns is None else request.recorded_ns


def pause_before(request: Request, pauses: Mapping[str, Pause]) -> Pause | None:
    # A copy made by `repeat` has its original's id after the last ~.
    return (pauses.get(request.id) or pauses.get(request.id.rpartition("~")[2])) if pauses else None
