"""Prepares the process for a timed run: its event loop, its helpers and its open-file limit."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
_SIGNAL_POLL_S = 0.25
_OUR_HOME = str(Path(__file__).parent.parent)  # First on a helper's path, so that a user's live.py does not hide us.
_FALLBACK_OPEN_FILES = 65_536, 10_240  # macOS reports no hard limit, yet has one.

if sys.platform == "win32":
    new_event_loop = asyncio.new_event_loop

    def raise_open_file_limit() -> int | None:
        return None
else:
    import resource

    import uvloop

    new_event_loop = uvloop.new_event_loop

    def raise_open_file_limit() -> int | None:
        """Raises the limit as far as the system allows, and returns it."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (hard, *_FALLBACK_OPEN_FILES):
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
                if wanted > 0:
                    return max(soft, wanted)
        return soft


def start_helper_process(module: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for this process to act on, so that the folder is completed.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [_OUR_HOME, *sys.path]))},
    )


def run_on_this_thread(main: Coroutine[Any, Any, Result]) -> Result:
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


def run_loop(main: Coroutine[Any, Any, Result]) -> Result:
    """Runs on a loop and a thread of its own, so it also works where a loop is running, as in Jupyter."""
    with ThreadPoolExecutor(1, "dagreplay-loop") as executor:
        outcome = executor.submit(run_on_this_thread, main)
        # A signal may reach any thread, but Python handles it only when this one wakes.
        while not outcome.done():
            wait([outcome], _SIGNAL_POLL_S)
        return outcome.result()
