"""What a run and its worker processes tell each other, pickled over the workers' standard streams."""

import pickle
from collections.abc import Iterator
from typing import IO

import attrs

from graphcore.admission import Admission, Drained
from graphcore.options import CutOff
from graphcore.record import Record
from graphcore.window import Window
from live.frozen import FrozenReply

# To a worker go a Job, its Share, Start, then any Admits, and Stop.


@attrs.frozen
class Share:
    number: int
    opening: list[Admission]
    """With 0 as the origin."""


@attrs.frozen
class Start:
    origin_ns: int
    opening: list[Admission]
    window: Window | None


@attrs.frozen
class Admit:
    admissions: list[Admission]
    window: Window | None


@attrs.frozen
class Stop:
    cut_off: CutOff | None


# From a worker come Ready, then any Results, at most one Measured, and an Ending.


class Ready:
    pass


class Measured:
    """All that this worker started in the window has ended."""


@attrs.frozen
class Results:
    records: list[tuple[int, Record]]
    replies: list[FrozenReply]
    drained: Drained | None
    in_flight: int


def send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def receive(stream: IO[bytes]) -> Iterator[object]:
    """Ends when the other side does, however it does."""
    while True:
        try:
            yield pickle.load(stream)
        except (EOFError, pickle.UnpicklingError, OSError):
            return
