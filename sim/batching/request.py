"""A request inside a replica."""

from collections.abc import Callable
from typing import Protocol

from graphcore.engine import Release
from sim.batching.cache import BlockPath, Lease

Rank = tuple[float, ...]


class Booking(Protocol):
    """A router's entry for a request, if it keeps its own account of the load."""

    def first_token_at(self, at_ns: int) -> None: ...

    def end(self) -> None: ...


class KvSource(Protocol):
    """A prompt's blocks, held on the prefill replica that computed them."""

    def fetch(self, receiver: int, blocks: int, now_ns: int) -> int:
        """Starts sending this many to a decode replica, and returns when they will have arrived."""

    def release_at(self, at_ns: int) -> None: ...


class ServedRequest:
    __slots__ = (
        "admission",
        "booking",
        "computed",
        "decode_offset",
        "emitted_ns",
        "final_length",
        "joined_length",
        "lease",
        "length",
        "preemptions",
        "prompt_length",
        "queued_at_ns",
        "queued_ns",
        "rank",
        "release",
        "reply_path",
        "requeued_ns",
        "reserved_blocks",
        "shared_length",
        "source",
    )

    def __init__(self, release: Release, path: BlockPath) -> None:
        self.release = release
        self.lease = Lease(path)
        self.prompt_length = prompt_length = release.request.input_length
        self.final_length = prompt_length + release.request.output_length
        self.length = prompt_length
        """The prompt plus the tokens emitted. Like `computed`, it is stale while `decode_offset` is set."""
        self.computed = 0
        self.decode_offset: int | None = None
        """While it decodes: tokens computed, less the position of its replica's decoders."""
        self.shared_length = prompt_length
        """How many of its tokens another request can hit: the prompt, and any reply that the next turn repeats."""
        self.reply_path: Callable[[], BlockPath] | None = None
        """Gives the path to `shared_length`, until the lease has taken it."""
        self.admission = 0
        """Rises with each admission to its replica, so the newest request has the highest."""
        self.rank: Rank = ()
        """Its place in a queue that is not first come, first served."""
        self.booking: Booking | None = None
        self.source: KvSource | None = None
        """Where its prompt was computed, until it starts on a decode replica."""
        self.joined_length = 0
        """Its length when it last joined the decoders."""
        self.reserved_blocks = 0
        self.emitted_ns = 0
        """When the step that last gave it a token ends, unless it has decoded since."""
        self.queued_at_ns = self.queued_ns = self.preemptions = 0
        self.requeued_ns = 0
        """The part of `queued_ns` that came after its first token."""
