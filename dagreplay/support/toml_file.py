"""Reads a TOML file that a person wrote."""

import tomllib
from pathlib import Path
from typing import Any

from graphcore.errors import InputError


def read_toml(path: Path, name: str, *, example: str) -> dict[str, Any]:
    """`example` shows a good line or two. A file that cannot be opened raises `OSError`."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{name}: is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}. Write lines like {example}.") from None
