"""What must happen once in a process before any other module of ours is imported."""

import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_NAMES = ("graphcore", "live", "sim")
_HOME = Path(__file__).parents[2]


@cache
def start_up() -> None:
    _claim_own_packages()
    from graphcore.wording import spell_options_with

    spell_options_with(_as_flag)


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _as_flag(keyword: str, value: object) -> str:
    return flag_name(keyword) + ("" if value is None else f" {value}")


def _claim_own_packages() -> None:
    """Imports each from beside this one, since a user's sim.py or live.py comes first on the path."""
    for name in _NAMES:
        spec = PathFinder.find_spec(name, [str(_HOME)])
        if not (spec and spec.loader and spec.origin):
            continue
        if name not in sys.modules:
            spec.loader.exec_module(sys.modules.setdefault(name, module_from_spec(spec)))
        elif (
            Path(file := getattr(sys.modules[name], "__file__", None) or name).resolve() != Path(spec.origin).resolve()
        ):
            raise ImportError(f"{file} was imported as {name!r}, which dagreplay needs for itself. Rename that file.")
