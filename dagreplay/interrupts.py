"""Turns Ctrl-C and SIGTERM into a request to stop, so that a run can complete its folder."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_REASONS = {signal.SIGINT: "interrupted by Ctrl-C", signal.SIGTERM: "stopped by SIGTERM"}
EXIT_CODES = {reason: 128 + number for number, reason in _REASONS.items()}


class Interrupted(KeyboardInterrupt):
    """A signal ended the work. `result` is what had been done by then, if anything."""

    def __init__(self, reason: str, result: object = None) -> None:
        super().__init__(reason)
        self.exit_code = EXIT_CODES[reason]
        self.result = result


@contextmanager
def _handled_by(handle: Callable[[str], None]) -> Iterator[None]:
    numbers = _REASONS if threading.current_thread() is threading.main_thread() else {}
    previous = {n: signal.signal(n, lambda number, _: handle(_REASONS[signal.Signals(number)])) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[Callable[[], str | None]]:
    """Yields a function that gives the reason to stop, once there is one."""
    reasons: list[str] = []
    with _handled_by(reasons.append):
        yield lambda: reasons[0] if reasons else None


def signals_raised() -> AbstractContextManager[None]:
    """For work that can stop anywhere: either signal raises `Interrupted`."""

    def interrupt(reason: str) -> None:
        raise Interrupted(reason)

    return _handled_by(interrupt)
