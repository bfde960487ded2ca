"""A request inside a replica."""

from typing import Protocol

from msgspec import Struct

from graphcore.engine import Release
from sim.batching.cache import Lease


class StepCounter(Protocol):
    def steps_ended_by(self, now_ns: int) -> int: ...


class Sequence(Struct, eq=False):
    release: Release
    lease: Lease
    prompt_length: int
    final_length: int
    length: int
    """The prompt plus the tokens emitted. Like `computed`, it is stale while `step_offset` is set."""
    queued_at_ns: int
    replica: StepCounter | None = None
    computed: int = 0
    step_offset: int | None = None
    """While it decodes: tokens computed, less its replica's step count."""
    queued_ns: int = 0
    requeued_ns: int = 0
    """The part of `queued_ns` that came after its first token."""
    preemptions: int = 0

    def tokens_by(self, now_ns: int) -> int:
        if self.replica is None or self.step_offset is None:
            return self.length - self.prompt_length
        return self.step_offset + self.replica.steps_ended_by(now_ns) + 1 - self.prompt_length
