"""A worker process: runs whole plays that the pool admits to it, and exits when the pool is gone."""

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from graphcore.admission import Admission, Drained, PlaySource
from graphcore.options import CutOff
from graphcore.record import Record
from graphcore.window import Window
from live.driver import Driver
from live.frozen import FrozenReply
from live.job import Job
from live.messages import Admit, Measured, Ready, Results, Share, Start, Stop, receive, send
from live.runtime import run_loop
from live.single import due_at_origin


class _Link(PlaySource):
    """The pool as a driver sees it: a source of plays and a recorder."""

    driver: Driver
    _drained: Drained | None = None
    _in_flight = 0

    def admit(self, order: Admit) -> None:
        self.window = order.window
        self.driver.admit(order.admissions)

    def refill(self, drained: Drained) -> Sequence[Admission]:
        if drained.admission.lane is not None or drained.admission.primes:
            # One message carries both the play's last records and its free lane, in case this process dies between.
            self._drained = drained
            self.driver.outbox.flush()
        return ()

    def stops_once_measured(self) -> bool:
        send(sys.stdout.buffer, Measured())
        return False  # The others still need this one's load.

    def admitted(self, admission: Admission) -> None:
        """The pool logs them."""

    def store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        # Even if empty, as a sign of life.
        send(sys.stdout.buffer, Results(records, replies, self._drained, self._in_flight))
        self._drained = None

    def stands_at(self, in_flight: int, window: Window | None) -> None:
        self._in_flight = in_flight

    def stop_reason(self) -> None:
        return None


def _relay(orders: Iterator[object], link: _Link, loop: asyncio.AbstractEventLoop) -> None:
    for order in orders:
        with suppress(RuntimeError):  # The loop has already ended by itself.
            match order:
                case Admit():
                    loop.call_soon_threadsafe(link.admit, order)
                case Stop(None):
                    loop.call_soon_threadsafe(link.driver.finish)
                case Stop(CutOff(reason, _, planned)):
                    loop.call_soon_threadsafe(partial(link.driver.cut_off, reason, planned=planned))
    os._exit(1)


async def _serve(orders: Iterator[object]) -> None:
    gc.disable()  # Scanning the graph as it is unpickled only costs time, and the driver collects by hand.
    job, share = next(orders, None), next(orders, None)
    if not (isinstance(job, Job) and isinstance(share, Share)):
        return
    link = _Link(share.opening)
    link.driver = driver = Driver(job, link, share.opening, share.number)
    async with driver.prepared(due_at_origin(link)):
        send(sys.stdout.buffer, Ready())
        if isinstance(start := await asyncio.to_thread(next, orders, None), Start):  # Sockets are tended meanwhile.
            link.opening, link.window = start.opening, start.window
            threading.Thread(target=_relay, args=(orders, link, asyncio.get_running_loop()), daemon=True).start()
            send(sys.stdout.buffer, await driver.run(start.origin_ns, link, until_told=True))


def main() -> None:
    # A supervisor may signal every process, and the pool must be left to complete the folder.
    for name in signal.Signals.__members__.keys() & {"SIGTERM", "SIGHUP"}:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    with suppress(BrokenPipeError):
        run_loop(_serve(receive(sys.stdin.buffer)))
    os._exit(0)  # An orderly exit would wait for the thread that is blocked on standard input.


if __name__ == "__main__":
    main()
