"""What a live driver is given, and where its records go."""

from typing import Protocol

import attrs

from graphcore.admission import Admission
from graphcore.load import Load
from graphcore.record import Record
from graphcore.window import Window
from live.frozen import FrozenReply
from live.plan import Plan


class Recorder(Protocol):
    def store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        """Takes finished records, each after its request's serial."""

    def admitted(self, admission: Admission) -> None:
        """Takes an admission that is to be logged."""

    def stands_at(self, in_flight: int, window: Window | None) -> None:
        """Takes the state of the run, several times a second."""

    def stop_reason(self) -> str | None:
        """Why the run should be cut off, if it should."""


@attrs.frozen
class Job:
    load: Load
    plan: Plan
