"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, so that a run can complete its folder."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import attrs

_STOPPING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@attrs.frozen
class Signalled:
    number: signal.Signals

    @property
    def reason(self) -> str:
        return "interrupted by Ctrl-C" if self.number == signal.SIGINT else f"stopped by {self.number.name}"

    @property
    def exit_code(self) -> int:
        return 128 + self.number


class Interrupted(KeyboardInterrupt):
    """A signal ended the work. `result` is what had been done by then, if anything."""

    def __init__(self, signalled: Signalled, result: object = None) -> None:
        super().__init__(signalled.reason)
        self.exit_code = signalled.exit_code
        self.result = result


@attrs.define
class DeferredStop:
    signalled: Signalled | None = None

    def reason(self) -> str | None:
        return self.signalled.reason if self.signalled else None

    def raise_if_signalled(self, result: object = None) -> None:
        if self.signalled:
            raise Interrupted(self.signalled, result)


@contextmanager
def _handled_by(handle: Callable[[Signalled], None]) -> Iterator[None]:
    numbers = _STOPPING if threading.current_thread() is threading.main_thread() else []
    # nohup ignores SIGHUP so that the run outlives its terminal.
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {n: signal.signal(n, lambda number, _: handle(Signalled(signal.Signals(number)))) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[DeferredStop]:
    """For work that stops at a point of its own choosing."""
    stop = DeferredStop()

    def remember(signalled: Signalled) -> None:
        stop.signalled = stop.signalled or signalled

    with _handled_by(remember):
        yield stop


def signals_raised() -> AbstractContextManager[None]:
    """For work that can stop anywhere: each signal raises `Interrupted`."""

    def interrupt(signalled: Signalled) -> None:
        raise Interrupted(signalled)

    return _handled_by(interrupt)
