"""Small things that every layer shares."""

import logging
import os
from typing import Any, TypeAlias

import msgspec

PathLike: TypeAlias = str | os.PathLike[str]
log = logging.getLogger("dagreplay")


def as_stored(value: object) -> Any:
    """As it will be read back from JSON. Options from a notebook are often numpy scalars."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda scalar: scalar.item()))
