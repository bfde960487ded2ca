"""What the reader of each tool gives, and how they all decode."""

import json
from contextlib import suppress
from typing import TypeVar

import attrs
import msgspec

from dagreplay.traces.measured import Measured
from dagreplay.traces.schema import explain

_Shape = TypeVar("_Shape")


@attrs.frozen
class Benchmark:
    requests: list[Measured]
    is_closed_loop: bool | None = None
    """None where the file does not say."""
    doubt: str | None = None


def decoded(text: str, shape: type[_Shape]) -> _Shape:
    """Unlike a trace, these files have many fields that mean nothing to us, and each version adds more."""
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        fault = error
    # Python's own dialect has NaN, Infinity, and halves of an emoji in a reply's text.
    with suppress(json.JSONDecodeError, RecursionError):
        try:
            return msgspec.convert(json.loads(text), shape, strict=False)
        except msgspec.ValidationError as error:
            fault = error
    raise explain(fault, text)
