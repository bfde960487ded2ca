"""Replay LLM agent traces, simulated or live. This package is the only public import."""

import lazy_loader

from dagreplay.support.start_up import start_up

# __init__.pyi lists the names. Each is imported on first use, so a command pays only for its own libraries.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__:
        start_up()
    return _load(name)
