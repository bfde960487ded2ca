"""Writes a user's output file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from graphcore.errors import InputError

OWNER_ONLY = 0o600
ANYONE = 0o666


def create(path: Path, *, private: bool = False, buffering: int = -1) -> BinaryIO:
    """A new file that has its permissions from its first byte."""
    mode = OWNER_ONLY if private else ANYONE
    return open(path, "xb", buffering=buffering, opener=lambda name, flags: os.open(name, flags, mode))


def require_writable(path: Path, *, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Name a file to write.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextmanager
def replacing(path: Path, *, overwrite: bool = True, private: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is written."""
    require_writable(path, overwrite=overwrite)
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
    finally:
        draft.unlink(missing_ok=True)
