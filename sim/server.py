"""What the driver needs of a server model."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from graphcore.engine import Release
from graphcore.graph import Request
from graphcore.prefix_tree import Span
from graphcore.record import Record

Finish = Callable[[Record], None]
"""A model calls this at the moment that a request ends, with its record filled in."""
Functions = Mapping[str, Callable[..., Any]]
"""A user's routers and queue orders, each under the key of the server file that it stands in for."""


class Prompts(Protocol):
    @property
    def block_tokens(self) -> int: ...

    def path(self, index: int) -> list[Span]: ...


RepeatedReplies = Mapping[int, tuple[int, int]]
"""From a request's index to the index of the next turn, and how many tokens of the reply that one repeats."""


class Unfinished(NamedTuple):
    record: Record
    tokens: int
    """Emitted so far."""
    first_token_ns: int | None
    last_token_ns: int | None


class ReplicaSample(Struct, gc=False):
    """One line of replicas.jsonl."""

    perf_ns: int
    replica: int
    running: int
    waiting: int
    held_blocks: int
    cached_blocks: int
    host_blocks: int


class ServerModel(Protocol):
    def submit(self, release: Release) -> None:
        """Take a request that has just been dispatched."""

    def abort(self, indexes: Container[int]) -> None:
        """Stop work on these requests, whose clients have left. Ask again for any that has not ended soon after."""

    def unfinished(self, now_ns: int) -> Iterator[Unfinished]:
        """How far each request in the model has come."""

    def sample(self, now_ns: int) -> list[tuple[int, ...]]:
        """The fields of a `ReplicaSample` for each replica, if the model has replicas."""

    def forget(self, copy: int) -> None:
        """No request of this copy of the plays will come again."""


def succeed(record: Record, request: Request, last_event_ns: int) -> None:
    """Fill in what every simulated success reports."""
    record.status, record.length_mismatch = "ok", False
    record.usage_prompt_tokens, record.usage_completion_tokens = request.input_length, request.output_length
    record.streamed_tokens, record.last_event_perf_ns = request.output_length, last_event_ns
    if request.output_length:
        record.last_token_perf_ns = last_event_ns
