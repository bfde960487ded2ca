"""A worker process, as the pool sees it."""

import threading
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic

from live.messages import Start, Stop, receive, send
from live.runtime import start_helper_process


class WorkerProcess:
    def __init__(self, number: int, inbox: "SimpleQueue[tuple[WorkerProcess, object]]") -> None:
        self.number = number
        self.in_flight = 0
        self._process = start_helper_process("live.worker")
        self._heard_s = monotonic()
        self._orders: SimpleQueue[object] = SimpleQueue()
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()
        threading.Thread(target=self._speak, daemon=True).start()

    def tell(self, order: object) -> None:
        self._orders.put(order)
        if isinstance(order, Start | Stop):
            self.restart_patience()

    def restart_patience(self) -> None:
        self._heard_s = monotonic()

    def silent_s(self) -> float:
        return monotonic() - self._heard_s

    def kill(self) -> int:
        self._orders.put(None)
        self._process.kill()
        return self._process.wait()

    def _speak(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stream:  # If it has died, the listener will say so.
            for order in iter(self._orders.get, None):
                send(stream, order)

    def _listen(self, inbox: "SimpleQueue[tuple[WorkerProcess, object]]") -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for message in receive(stream):
                self._heard_s = monotonic()
                inbox.put((self, message))
        inbox.put((self, None))
