"""What a run and its worker processes tell each other, pickled over the workers' standard streams."""

import pickle
from collections.abc import Iterator
from typing import IO

import attrs

from graphcore.admission import Admission, Drained
from graphcore.record import Record
from live.frozen import FrozenReply

# To a worker go a Job, its Share, Start, then any Admissions, and Stop.


@attrs.frozen
class Share:
    opening_plays: list[int]
    at_origin: int


@attrs.frozen
class Start:
    origin_ns: int
    opening: list[Admission]


@attrs.frozen
class Stop:
    cut_off_reason: str | None


# From a worker come Ready, then any Results, and an Ending.


class Ready:
    pass


@attrs.frozen
class Results:
    records: list[tuple[int, Record]]
    replies: list[FrozenReply]
    drained: Drained | None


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
