"""The two kinds of error: the user's input is wrong, or a run could not go on."""

import math

from graphcore.wording import option

FAULTS_SHOWN = 10


class InputError(ValueError):
    """Bad input or options. Each fault names its place, its cause and a remedy."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        lines = list(self.faults[:FAULTS_SHOWN])
        if len(self.faults) > FAULTS_SHOWN:
            lines.append("More faults follow these.")
        return "\n".join(lines)


class UnreplayableBranchError(InputError):
    """Recorded inputs are missing or corrupt. `branches` maps each branch id to the reason."""

    def __init__(self, branches: dict[str, str]) -> None:
        super().__init__(*branches.values())
        self.branches = branches

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        return type(self), (self.branches,)

    def __str__(self) -> str:
        remedy = f"An input is never rebuilt from a parent. Record these again, or pass {option('skip_unreplayable')}."
        return "\n".join([*self.faults, remedy])


class RunError(RuntimeError):
    """A run began and could not go on."""


class NoticeError(RunError):
    """A driver reported an event that cannot have happened."""


class StalledError(RunError):
    """Work is left, but nothing is in flight and nothing is due."""


def require_count(name: str, value: int | None) -> None:
    """Refuse an option that is given and is not a whole number from 1."""
    if value is not None and (not hasattr(value, "__index__") or value < 1):
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_amount(name: str, value: float | None, *, allow_zero: bool = False) -> None:
    """Refuse an option that is given and is not a finite, positive number."""
    if value is not None and not (math.isfinite(value) and (value > 0 or (allow_zero and value == 0))):
        bound = "0 or more" if allow_zero else "above 0"
        raise InputError(f"{name} must be a finite number, {bound}, not {value!r}.")


def require_amount_or_zero(name: str, value: float | None) -> None:
    require_amount(name, value, allow_zero=True)
