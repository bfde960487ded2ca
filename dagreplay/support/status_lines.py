"""Shows how work is going, without ever making it wait for a terminal, a pipe or a notebook."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Literal

from dagreplay.support.basics import log
from dagreplay.support.display import printable

Screen = Literal["terminal", "notebook", "log"]
_CLOSING_S = 2
_ERASE_DOWN, _WRAP_OFF, _WRAP_ON = "\x1b[J", "\x1b[?7l", "\x1b[?7h"


def screen_kind() -> Screen:
    if "ipykernel" in sys.modules:
        return "notebook"
    return "terminal" if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else "log"


class StatusLines:
    """A thread does the writing, which can block, as after Ctrl-S. It does nothing else, so it barely holds the GIL."""

    def __init__(self) -> None:
        self.screen = screen_kind()
        self._inbox: SimpleQueue[Sequence[str] | None] = SimpleQueue()
        self._shown: Sequence[str] = ()
        self._thread = threading.Thread(target=self._write_all, name="dagreplay-status", daemon=True)
        self._thread.start()

    def show(self, lines: Sequence[str]) -> None:
        """Replaces the last status, or in a log follows it. It is dropped if the screen is not keeping up."""
        if self._inbox.empty():
            self._inbox.put(list(lines))

    def warn(self, text: str) -> None:
        """Stays on the screen, above the status."""
        self._inbox.put(text)

    def close(self) -> None:
        self._inbox.put([])
        self._inbox.put(None)
        self._thread.join(_CLOSING_S)

    def _write_all(self) -> None:
        for item in iter(self._inbox.get, None):
            with suppress(OSError, ValueError):  # The terminal may be gone, and the work must still be completed.
                if isinstance(item, str):
                    shown = self._shown
                    self._draw(())
                    log.warning(item)
                    self._draw(shown)
                elif self.screen != "log":
                    self._draw([printable(line) for line in item])
                elif item:
                    log.info(" | ".join(item))

    def _draw(self, lines: Sequence[str]) -> None:
        if not (lines or self._shown):
            return
        if self.screen == "notebook":  # It has no cursor to move up.
            text = "\r" + " | ".join(lines).ljust(len(" | ".join(self._shown))) + "\r" * (not lines)
        else:  # A line that wrapped would take more rows than are erased.
            up = f"\x1b[{len(self._shown)}F" if self._shown else ""
            text = up + _ERASE_DOWN + _WRAP_OFF + "".join(f"{line}\n" for line in lines) + _WRAP_ON
        self._shown = lines
        sys.stderr.write(text)
        sys.stderr.flush()
