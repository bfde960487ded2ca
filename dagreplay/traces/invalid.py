"""What becomes of invalid plays: their faults are listed together, or the plays are left out."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Literal

import attrs

from graphcore.errors import FAULTS_SHOWN, InputError
from graphcore.wording import counted, option

Unit = Literal["play", "row", "file"]
_SCALAR = r'"(?:[^"\\]|\\.)+"|(?<![-\d.])\d+'


class InvalidPlaysError(InputError):
    """Faults that spoil only part of the input."""

    def __str__(self) -> str:
        return f"{super().__str__()}\nTo leave out what is invalid and go on, use {option('skip_invalid')}."


@attrs.define
class Invalid:
    skip: bool
    faults: list[str] = attrs.Factory(list)
    left_out: Counter[Unit] = attrs.Factory(Counter)
    _bad_rows: list[Collection[str]] = attrs.Factory(list)
    """The names in each bad row of the current input, which say what play it belonged to."""

    def add(self, fault: str, unit: Unit = "play") -> None:
        self._keep(fault)
        self.left_out[unit] += 1

    def add_row(self, fault: str, names: Collection[str]) -> None:
        """For a play of many rows. `spoiled` finds the play by these names, once all rows are read."""
        self._keep(fault)
        self._bad_rows.append(names)

    def _keep(self, fault: str) -> None:
        if len(self.faults) <= FAULTS_SHOWN:
            self.faults.append(fault)
        if len(self.faults) > FAULTS_SHOWN:
            self.refuse()

    def refuse(self, *, any_valid: bool = True) -> None:
        """Raises the faults so far, unless the user chose to go on without their plays."""
        if self.faults and not self.skip:
            raise (InvalidPlaysError if any_valid else InputError)(*self.faults)

    def spoiled(self, plays: Iterable[Iterable[str]]) -> set[int]:
        """Which of these plays, each given as the names in its rows, lost a row."""
        if not self._bad_rows:
            return set()
        bad_names = {name for names in self._bad_rows for name in names}
        hits = {number: hit for number, names in enumerate(plays) if (hit := bad_names.intersection(names))}
        self.left_out["play"] += len(hits)
        accounted_for = set().union(*hits.values())
        for names in self._bad_rows:
            if accounted_for.isdisjoint(names):  # No good row has its names.
                self.left_out["play" if names else "row"] += 1
            accounted_for.update(names)
        self._bad_rows.clear()
        return set(hits)

    def summary(self) -> str:
        parts = [counted(count, f"invalid {unit}") for unit, count in self.left_out.items() if count]
        return f"{option('skip_invalid')} left out {' and '.join(parts)}."


def names_in(text: str, keys: Sequence[str]) -> set[str]:
    """The values of these keys in a row that may not even be JSON."""
    names = set()
    for key in keys:
        for value in re.findall(rf'"{key}"\s*:\s*({_SCALAR}|\[[^\]]*)', text):
            for scalar in re.findall(_SCALAR, value):
                with suppress(ValueError):
                    names.add(str(json.loads(scalar)))
    return names
