"""Helps with work that makes millions of objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Graphs and records form no garbage cycles, so scanning them as they grow only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # With the next line, this ages all that was made without the scan that would come next.
            gc.unfreeze()
            gc.enable()
