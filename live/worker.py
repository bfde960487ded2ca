"""A worker process: runs whole plays that the pool admits to it, and exits when the pool is gone."""

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

from graphcore.admission import Admission, Drained
from graphcore.record import Record
from live.driver import Driver
from live.frozen import FrozenReply
from live.job import Job
from live.messages import Ready, Results, Share, Start, Stop, receive, send
from live.runtime import run_loop


class _Link:
    """The pool as a driver sees it: a source of plays and a recorder."""

    driver: Driver
    start: Start
    _drained: Drained | None = None

    def opening(self) -> list[Admission]:
        return self.start.opening

    def refill(self, drained: Drained) -> None:
        if drained.lane is not None:
            # One message carries both the play's last records and its free lane, in case this process dies between.
            self._drained = drained
            self.driver.outbox.flush()

    def close(self) -> list[int]:
        return []

    def store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        send(sys.stdout.buffer, Results(records, replies, self._drained))  # Even if empty, as a sign of life.
        self._drained = None

    def stop_reason(self) -> None:
        return None


def _relay(orders: Iterator[object], driver: Driver, loop: asyncio.AbstractEventLoop) -> None:
    for order in orders:
        with suppress(RuntimeError):  # The loop has already ended by itself.
            match order:
                case Admission():
                    loop.call_soon_threadsafe(driver.admit, order)
                case Stop(None):
                    loop.call_soon_threadsafe(driver.finish)
                case Stop(str(reason)):
                    loop.call_soon_threadsafe(driver.cut_off, reason)
    os._exit(1)


async def _serve(orders: Iterator[object]) -> None:
    gc.disable()  # Scanning the graph as it is unpickled only costs time, and the driver collects by hand.
    job, share = next(orders, None), next(orders, None)
    if not (isinstance(job, Job) and isinstance(share, Share)):
        return
    link = _Link()
    link.driver = driver = Driver(job, link, share.opening_plays)
    async with driver.prepared(share.at_origin):
        send(sys.stdout.buffer, Ready())
        if isinstance(start := await asyncio.to_thread(next, orders, None), Start):  # Sockets are tended meanwhile.
            link.start = start
            threading.Thread(target=_relay, args=(orders, driver, asyncio.get_running_loop()), daemon=True).start()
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
