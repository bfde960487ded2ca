"""TTFT over TLS behind a 60 ms round trip, beside a keep-alive client's; and servers that close idle sockets."""

import argparse
import http.client
import json
import os
import ssl
import subprocess
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, row
from benchmarks.servers import Referee, announcing_server, distant_referee, llama_server, referee

_TURNS = 6


def agent_ttfts_ms(url: str, think_s: float, authority_file: str = "", turns: int = _TURNS) -> list[float]:
    """An agent that keeps one connection open, which it has made before its first call."""
    parts, times_ms = urlsplit(url), []
    connection = http.client.HTTPConnection(parts.netloc)
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=authority_file)
        connection = http.client.HTTPSConnection(parts.netloc, context=context)
    with closing(connection):
        connection.connect()
        for turn in range(turns):
            time.sleep(think_s * bool(turn))
            messages = [{"role": "user", "content": f"step {number}"} for number in range(turn + 1)]
            body = json.dumps({"model": "referee", "stream": True, "max_tokens": 4, "messages": messages})
            start_s = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", body.encode())
            response = connection.getresponse()
            while (line := response.readline()) and b'" the"' not in line:
                pass
            times_ms.append(1000 * (time.perf_counter() - start_s))
            response.read()
    return times_ms


def _trusting(server: Referee) -> list[str]:
    return ["env", f"SSL_CERT_FILE={server.authority_file}", *DAGREPLAY]


def _replayed(server: Referee, trace: Path, *options: str) -> dagreplay.Run:
    command = [*_trusting(server), "run", str(trace), "--url", server.url, "--out", "run", "--overwrite", *options]
    subprocess.run(command, capture_output=True, check=False)
    return dagreplay.load_run("run")


def _from_dispatch_ms(run: dagreplay.Run) -> list[float]:
    """Without taking off `connect_ns`, so this shows that the socket really was ready."""
    return [((r.first_token_perf_ns or 0) - (r.start_perf_ns or 0)) / 1e6 for r in run.read_records()]


def first_tokens() -> None:
    heading("Think time", "Keep-alive client", "Synthetic", "Frozen", "An agent behind `record`")
    for think_s in (0, 0.5, 10):
        journal = Path(f"agent-{think_s}.db")
        trace = make_trace(Path("chain.jsonl"), f"chains --plays 1 --turns {_TURNS} --delay-ms {think_s * 1000:.0f}")
        with distant_referee("--ttft-ms", 100) as server:
            direct_ms = median(agent_ttfts_ms(server.url, think_s, server.authority_file))
            proxy = [*_trusting(server), "record", "--upstream", server.url, "--journal", journal, "--port", 0]
            with announcing_server(proxy) as url:
                behind_ms = agent_ttfts_ms(url, think_s)
            replays_ms = [_from_dispatch_ms(_replayed(server, source)) for source in (trace, journal)]
        excess = (f"{median(ms) - direct_ms:+.1f} ms ({max(ms) - direct_ms:+.1f})" for ms in (*replays_ms, behind_ms))
        row(f"{think_s:g} s", f"{direct_ms:.1f} ms", *excess)


def _around(limit_ms: int, plays: int, turns: int) -> Path:
    """Think times spread around the moment at which the server closes a socket."""
    with Path("around.jsonl").open("w") as file:
        for play in range(plays):
            for turn in range(turns):
                delay_ms = max(0, limit_ms - 100) + (37 * play + 11 * turn) % 140 * (play % 4 > 0 or limit_ms > 1)
                timing = {"delay": delay_ms} if turn else {"timestamp": 13 * play}
                lengths = {"input_length": 64, "output_length": 2, "hash_ids": [play]}
                print(json.dumps({"session_id": f"s{play}", **timing, **lengths}), file=file)
    return Path("around.jsonl")


def idle_closes(llama: tuple[str, str] | None) -> None:
    heading("Server closes idle sockets after", "Loopback", "TLS, 60 ms away", "The same, unused sockets too")
    for limit_ms, turns in ((1, 40), (200, 40), (5000, 5)):
        cells: list[str] = []
        closes = ("--idle-close-ms", limit_ms)
        for start in (referee(*closes), distant_referee(*closes), distant_referee(*closes, "--close-unused")):
            if limit_ms == 1 and len(cells) == 2:  # No request can cross the link in a millisecond.
                cells.append("-")
                continue
            with start as server:
                counts = _replayed(server, _around(limit_ms, 24, turns), "--mooncake-rows", "whole").counts
            cells.append(f"{counts['ok']} of {counts['requests']} ok, {len(server.replayed)} arrived")
        row(f"{limit_ms:,} ms", *cells)
    if llama:
        with llama_server(*llama) as url:
            counts = _replayed(Referee(url), _around(1, 4, 50), "--mooncake-rows", "whole").counts
        row("llama.cpp, after each stream", f"{counts['ok']} of {counts['requests']} ok", "-", "-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=os.path.abspath)
    parser.add_argument("--gguf", type=os.path.abspath)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        first_tokens()
        idle_closes((args.llama_server, args.gguf) if args.llama_server else None)


if __name__ == "__main__":
    main()
