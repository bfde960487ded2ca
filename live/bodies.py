"""Builds and digests bodies ahead of need, in slices short enough to fit between deadlines."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator

from graphcore.copies import Marks
from graphcore.graph import Graph
from live.words import TOKEN_BYTES

_LONG_PROMPT_TOKENS = 512
_DIGEST_SLICE_BYTES = 128 * 1024
_UNDIGESTED_AT_MOST_BYTES = 4 * 2**20


class Digest:
    """Lets go of its body as soon as it has read it all."""

    __slots__ = ("_hash", "unread")

    def __init__(self, body: bytes) -> None:
        self._hash = hashlib.sha256()
        self.unread: memoryview | bytes = body

    def read(self, most_bytes: int) -> None:
        view = memoryview(self.unread)
        self._hash.update(view[:most_bytes])
        self.unread = view[most_bytes:] or b""

    def finish(self) -> str:
        self._hash.update(self.unread)
        self.unread = b""
        return self._hash.hexdigest()


class BodyStore:
    def __init__(self, graph: Graph, pieces: Callable[[int], Iterator[bytes]], budget_bytes: int) -> None:
        self._requests = graph.requests
        self.has_long_prompts = any(request.input_length >= _LONG_PROMPT_TOKENS for request in graph.requests)
        self._pieces = pieces
        self._spare_bytes = budget_bytes
        self._expected: OrderedDict[int, None] = OrderedDict()
        self._building: tuple[int, Iterator[bytes], list[bytes]] | None = None
        self._ready: dict[int, tuple[bytes, Digest]] = {}
        self._undigested: deque[tuple[Digest, int]] = deque()
        self._undigested_bytes = 0
        self._size = len(graph.requests)
        self.gone = Marks(self._size)

    def expect(self, serial: int) -> None:
        copy, index = divmod(serial, self._size)
        request = self._requests[index]
        if self.gone.has(copy, index) or serial in self._ready:
            return
        if not (request.frozen and request.frozen.unreplayable):
            self._expected[serial] = None

    def take(self, serial: int) -> tuple[bytes, Digest]:
        """The body, built now if it was not ready."""
        return self.forget(serial) or self._assembled(list(self._pieces(serial)))

    def forget(self, serial: int) -> tuple[bytes, Digest] | None:
        self.gone.mark(*divmod(serial, self._size))
        self._expected.pop(serial, None)
        if ready := self._ready.pop(serial, None):
            self._spare_bytes += len(ready[0])
        return ready

    @property
    def has_work(self) -> bool:
        return bool(self._undigested) or self._next_to_build() is not None

    def work(self) -> None:
        """Does one slice."""
        serial = self._next_to_build()
        if serial is None:
            if self._undigested:
                self._digest_oldest(_DIGEST_SLICE_BYTES)
            return
        if self._building is None or self._building[0] != serial:
            self._building = (serial, self._pieces(serial), [])
        _, pieces, built = self._building
        if (piece := next(pieces, None)) is not None:
            built.append(piece)
            return
        self._building = None
        del self._expected[serial]
        ready = self._ready[serial] = self._assembled(built)
        self._spare_bytes -= len(ready[0])

    def _digest_oldest(self, most_bytes: int) -> None:
        digest, size = self._undigested[0]
        digest.read(most_bytes)
        if not digest.unread:
            self._undigested.popleft()
            self._undigested_bytes -= size

    def _next_to_build(self) -> int | None:
        serial = next(iter(self._expected), None)
        if serial is None or self._requests[serial % self._size].input_length * TOKEN_BYTES > self._spare_bytes:
            return None
        return serial

    def _assembled(self, pieces: list[bytes]) -> tuple[bytes, Digest]:
        body = b"".join(pieces)
        digest = Digest(body)
        if len(body) > _LONG_PROMPT_TOKENS * TOKEN_BYTES:
            self._undigested.append((digest, len(body)))
            self._undigested_bytes += len(body)
            while self._undigested_bytes > _UNDIGESTED_AT_MOST_BYTES:  # A run with no gaps must not hoard bodies.
                self._digest_oldest(self._undigested[0][1])
        return body, digest
