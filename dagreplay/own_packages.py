"""Keeps a user's sim.py or live.py from hiding the top-level packages of those names that we install."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_NAMES = ("graphcore", "live", "sim")
_HOME = Path(__file__).parent.parent


def claim_own_packages() -> None:
    """Imports each from beside this package, and not from the script's folder, which comes first on the path."""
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
