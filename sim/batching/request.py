"""A request inside a replica."""

from collections.abc import Callable

from graphcore.engine import Release
from sim.batching.cache import BlockPath, Lease

Rank = tuple[float, ...]


class ServedRequest:
    __slots__ = (
        "admission",
        "computed",
        "emitted_ns",
        "final_length",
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
        "step_offset",
    )

    def __init__(self, release: Release, path: BlockPath) -> None:
        self.release = release
        self.lease = Lease(path)
        self.prompt_length = prompt_length = release.request.input_length
        self.final_length = prompt_length + release.request.output_length
        self.length = prompt_length
        """The prompt plus the tokens emitted. Like `computed`, it is stale while `step_offset` is set."""
        self.computed = 0
        self.step_offset: int | None = None
        """While it decodes: tokens computed, less its replica's step count."""
        self.shared_length = prompt_length
        """How many of its tokens another request can hit: the prompt, and any reply that the next turn repeats."""
        self.reply_path: Callable[[], BlockPath] | None = None
        """Gives the path to `shared_length`, until the lease has taken it."""
        self.admission = 0
        """Rises with each admission to its replica, so the newest request has the highest."""
        self.rank: Rank = ()
        """Its place in a queue that is not first come, first served."""
        self.reserved_blocks = 0
        self.emitted_ns = 0
        """When the step that last gave it a token ends, unless it has decoded since."""
        self.queued_at_ns = self.queued_ns = self.preemptions = 0
        self.requeued_ns = 0
        """The part of `queued_ns` that came after its first token."""
