"""What came back for a frozen input."""

from msgspec import Struct


class FrozenReply(Struct):
    index: int
    model: str
    output: str
