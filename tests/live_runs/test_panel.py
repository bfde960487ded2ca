import asyncio
import os
import pty
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
from aiohttp import web

import dagreplay
from benchmarks.measure import DAGREPLAY
from dagreplay.reporting import live_panel
from tests.support.scripted import exact, paced, scripted
from tests.support.traces import edge, row, write_trace


def chains(plays, turns, output=5):
    return write_trace(
        *(
            row(f"{play}:{turn}", *[edge(f"{play}:{turn - 1}")] * bool(turn), play=str(play), output=output)
            for play in range(plays)
            for turn in range(turns)
        )
    )


@pytest.fixture
def frequent_lines(monkeypatch):
    monkeypatch.setattr(live_panel, "_LOG_LINE_NS", 300_000_000)


@pytest.mark.usefixtures("frequent_lines")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_log_gets_plain_lines_with_the_load_and_the_recent_figures(cli, workers):
    answer = paced(*[{"content": "x"}] * 5, gap_s=0.02, usage={"prompt_tokens_details": {"cached_tokens": 1}})
    with scripted(answer) as (url, _):
        result = cli("run", chains(4, 10), "--url", url, "--workers", workers)
    lines = [line for line in result.err.splitlines() if "elapsed" in line]
    pattern = (
        r"0:0\d elapsed, about 0:0\d left \| \d+ of 40 ok, 0 failed, 4 in flight \| last \d s: [\d.]+ requests/s, "
        r"[\d.]+ output tokens/s, reuse 25.0% \| p50 / p90: TTFT [\d.]+ ms / .*, ITL [\d.]+ ms / .*lateness [\d.]+ ms"
    )
    assert (result.code, "\x1b" in result.err, "elapsed" in result.out) == (0, False, False)
    assert any(re.match(pattern, line) for line in lines), lines


@pytest.mark.usefixtures("frequent_lines")
def test_a_steady_run_says_which_phase_it_is_in(cli):
    with dagreplay.serve("fixed") as endpoint:
        flags = ("--steady", "--lanes", 2, "--warmup-s", 0.8, "--duration-s", 0.8, "--scrape-s", 0)
        shown = cli("run", chains(2, 5), "--url", endpoint.url, *flags).err
    assert shown.index("left (warming up)") < shown.index("left (measuring)")


def test_a_length_mismatch_is_told_once_unless_it_is_accepted(cli):
    with scripted(paced({"content": "x"}, usage={"completion_tokens": 1})) as (url, _):
        errors = [cli("run", chains(1, 3), "--url", url, *flags).err for flags in ([], ["--loose-lengths"])]
    assert [text.count("so the run will fail") for text in errors] == [1, 0]


def test_a_terminal_shows_an_error_while_the_run_goes_on_and_is_left_clean():
    seen = threading.Event()

    async def answer(call):
        if call.id and call.id != "0:0":
            return web.Response(status=500, text=f"out of memory at {call.id}\x1b[2J")
        while call.id and not seen.is_set():
            await asyncio.sleep(0.02)
        return await exact(call)

    ours, theirs = pty.openpty()
    shown = ""
    with scripted(answer) as (url, _):
        command = [*DAGREPLAY, "run", chains(4, 1), "--url", url, "--timeout-s", "30"]
        environment = {**os.environ, "TERM": "xterm"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
            os.close(theirs)
            with suppress(OSError):
                while data := os.read(ours, 65536):
                    shown += data.decode()
                    if "3 failed, 1 in flight" in shown:
                        seen.set()
            assert b"FAILED (errors: 3)" in process.stdout.read()
    os.close(ours)
    assert len(re.findall(r"note: \d:0 failed at 0:0\d: .*out of memory", shown)) == 1
    assert ("last error" in shown, "\x1b[2J" in shown) == (True, False)
    assert "elapsed" not in shown.rpartition("\x1b[J")[2]


@pytest.mark.usefixtures("frequent_lines")
def test_a_screen_that_takes_nothing_does_not_hold_up_the_run(monkeypatch):
    class Frozen:
        thawed = threading.Event()
        writes = 0

        def isatty(self):
            return True

        def write(self, _):
            self.writes += 1
            self.thawed.wait(30)

        flush = staticmethod(time.time)

    async def answer(call):
        await asyncio.sleep(0.1 if call.id else 0)
        if call.id == "0:7":
            written.append(screen.writes)
            screen.thawed.set()
        return await exact(call)

    written = []
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(live_panel, "_FIRST_FRAME_NS", 0)
    monkeypatch.setattr(sys, "stderr", screen := Frozen())
    with scripted(answer) as (url, _):
        run = dagreplay.run(chains(1, 8), url=url)
    assert (written, run.manifest.outcome) == ([1], "ok")
