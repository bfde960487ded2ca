"""Idle sockets of one kind, and how long the server has been seen to leave such a socket open.

A request written to a socket that the server is just closing is lost, and is never sent again. Headers do
not say when that happens: llama.cpp promises 5 s and closes at once. So a socket is trusted only for
half as long as another has been seen to survive. The oldest one is kept beyond that, as a witness.
"""

import math
from collections import deque
from itertools import islice

from graphcore.units import NS_PER_MS, NS_PER_S
from live.sockets import Socket

_LEAST_PROOF_NS = 100 * NS_PER_MS  # A busy server that closes at once can take a few milliseconds over it.
_MOST_PROOF_NS = 60 * NS_PER_S  # Gateways drop long-idle sockets without a word.
_CLOSE_REMEMBERED_NS = 10 * NS_PER_S


class IdleSockets:
    def __init__(self, survived_ns: int = 0) -> None:
        self.survived_ns = survived_ns
        self.sockets: deque[Socket] = deque()
        """Oldest first."""
        self._learns_from_ns = 0

    def trust_ns(self, setup_ns: int) -> int:
        """The age below which a socket is safe. A request's way to the server takes less than a set-up."""
        return self.survived_ns // 2 - setup_ns if self.survived_ns >= _LEAST_PROOF_NS else 0

    def is_learning(self, now_ns: int) -> bool:
        return now_ns >= self._learns_from_ns

    def take_youngest(self, now_ns: int, setup_ns: int) -> Socket | None:
        trusted_since_ns = now_ns - self.trust_ns(setup_ns)
        while self.sockets and self.sockets[-1].idle_since_ns > trusted_since_ns:
            if (socket := self.sockets.pop()).is_open():
                return socket
            self._discard(socket, now_ns)
        return None

    def take_oldest(self, now_ns: int, setup_ns: int) -> Socket | None:
        """Closes every socket that is older than the one taken, the witness included."""
        trusted_since_ns = now_ns - self.trust_ns(setup_ns)
        while self.sockets:
            if (socket := self.sockets.popleft()).idle_since_ns > trusted_since_ns and socket.is_open():
                return socket
            self._discard(socket, now_ns)
        return None

    def count_trusted(self, at_ns: int, setup_ns: int, most: int) -> int:
        trusted_since_ns = at_ns - self.trust_ns(setup_ns)
        return sum(socket.idle_since_ns > trusted_since_ns for socket in islice(reversed(self.sockets), most))

    def review(self, now_ns: int, setup_ns: int) -> None:
        """Learns from the witness, and closes the other sockets that are too old to use."""
        sockets = self.sockets
        while sockets and not sockets[0].protocol.is_connected():
            self._discard(sockets.popleft(), now_ns)
        if sockets and self.is_learning(now_ns) and sockets[0].is_open():
            self.survived_ns = min(_MOST_PROOF_NS, max(self.survived_ns, now_ns - sockets[0].idle_since_ns))
        trusted_since_ns = now_ns - self.trust_ns(setup_ns)
        while len(sockets) > 1 and sockets[1].idle_since_ns <= trusted_since_ns:
            sockets[1].protocol.close()
            del sockets[1]

    def close(self, idle_before_ns: float = math.inf) -> None:
        while self.sockets and self.sockets[0].idle_since_ns < idle_before_ns:
            self.sockets.popleft().protocol.close()

    def _discard(self, socket: Socket, now_ns: int) -> None:
        if not socket.protocol.is_connected():  # The server closed it, at this age or before.
            self.survived_ns = min(self.survived_ns, now_ns - socket.idle_since_ns)
            self._learns_from_ns = now_ns + _CLOSE_REMEMBERED_NS
        socket.protocol.close()
