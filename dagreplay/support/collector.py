"""Pauses the garbage collector during work that makes millions of objects."""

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
            # Freezing and unfreezing moves the new objects to the oldest generation without scanning them.
            gc.freeze()
            gc.unfreeze()
            gc.enable()
