"""A progress bar on standard error, for work that someone is watching."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_REDRAW_S = 0.25

Progress = Callable[[int], None]
"""Takes the amount done so far."""


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Progress]:
    """Draws only inside the calls that it gets: a thread of its own would make a live run late."""
    if not ((sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar

    console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Bar(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    next_draw_s = time.monotonic() + 4 * _REDRAW_S  # Quick work shows no bar at all.

    def show(done: int) -> None:
        nonlocal next_draw_s
        if (now_s := time.monotonic()) >= next_draw_s:
            next_draw_s = now_s + _REDRAW_S
            with suppress(OSError):  # The terminal may be gone, and the folder must still be completed.
                bar.start()
                bar.update(task, completed=done, refresh=True)

    try:
        yield show
    finally:
        if bar.live.is_started:
            with suppress(OSError):
                bar.stop()
