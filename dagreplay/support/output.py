"""Writes a user's output file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from graphcore.errors import InputError, RunError

OWNER_ONLY = 0o600
ANYONE = 0o666


def create(path: Path, *, private: bool = False, buffering: int = -1) -> BinaryIO:
    """A new file that has its permissions from its first byte."""
    mode = OWNER_ONLY if private else ANYONE
    return open(path, "xb", buffering=buffering, opener=lambda name, flags: os.open(name, flags, mode))


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is written. `ownership` says whether it may."""
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(6)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = create(draft, private=private)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
    try:
        with file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise RunError(f"{path} cannot be written: {error.strerror or error}. Free some space.") from None
    finally:
        draft.unlink(missing_ok=True)
