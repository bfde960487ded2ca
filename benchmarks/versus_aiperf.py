"""The live driver beside NVIDIA's AIPerf: client on one core, the referee on another, judged by the referee's log."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, Cost, heading, measure, row, verdict
from benchmarks.servers import referee

_CLIENT_CORE, _SERVER_CORE = ("taskset", "-c", "0"), ("taskset", "-c", "1")
_DELAY_MS = 50
_AIPERF_OPTIONS = (
    "profile -m referee --tokenizer openai-community/gpt2 --endpoint-type chat --streaming --ui none "
    "--no-gpu-telemetry --no-server-metrics --use-server-token-count"
)


@attrs.frozen
class Seen:
    cost: Cost
    log: list[dict[str, Any]]

    def lateness_ms(self) -> Any:
        """From a turn's EOF, plus the delay, to the first byte of its session's next turn."""
        sessions: dict[str, list[dict[str, Any]]] = {}
        for entry in self.log:
            sessions.setdefault(entry["session"], []).append(entry)
        gaps_ns = [b["arrival_ns"] - a["eof_ns"] for turns in sessions.values() for a, b in pairwise(turns)]
        return np.array(gaps_ns) / 1e6 - _DELAY_MS

    def per_second(self, *, chunks: bool) -> float:
        span_ns = max(entry["eof_ns"] for entry in self.log) - min(entry["arrival_ns"] for entry in self.log)
        return float(sum(entry["max_tokens"] if chunks else 1 for entry in self.log) / span_ns * 1e9)

    def first_request_s(self) -> float:
        return float(min(entry["arrival_ns"] for entry in self.log) - self.cost.launched_ns) / 1e9


@attrs.frozen
class Contest:
    aiperf: str
    folder: Path

    def ours(self, server: str, *arguments: object, memory: bool = False) -> Seen:
        command = [*DAGREPLAY, "run", *arguments, "--out", self.folder / "ours", "--overwrite"]
        return self._watch(command, server, memory)

    def theirs(self, server: str, *arguments: object, memory: bool = False) -> Seen:
        cache = f"AIPERF_DATASET_MMAP_CACHE_DIR={self.folder / 'cache'}"
        return self._watch(["env", cache, self.aiperf, *_AIPERF_OPTIONS.split(), *arguments], server, memory)

    def _watch(self, command: Sequence[object], server_options: str, memory: bool) -> Seen:
        with referee("--light", "--max-seconds", 1800, *server_options.split(), prefix=_SERVER_CORE) as server:
            cost = measure([*_CLIENT_CORE, *command, "--url", server.url], watch_tree=memory, cwd=self.folder)
        return Seen(cost, [entry for entry in server.log if entry["session"]])

    def chains(
        self, sessions: int, turns: int, tokens: int, server: str, *, together: bool = False
    ) -> tuple[Seen, Seen]:
        """Sessions start spread over one turn's period, as unrelated agents would, or else all together."""
        gap_ms = 0 if together else 2 * _DELAY_MS / sessions
        shape = f"chains --plays {sessions} --turns {turns} --prompt-tokens {tokens} --gap-ms {gap_ms}"
        with (peer_trace := self.folder / "turns.jsonl").open("w") as file:
            for session in range(sessions):
                for turn in range(turns):  # AIPerf adds the history itself, so later turns bring one token.
                    timing = (
                        {"delay": _DELAY_MS, "input_length": 1}
                        if turn
                        else {"timestamp": session * gap_ms, "input_length": tokens}
                    )
                    print(json.dumps({"session_id": f"s{session}", "output_length": 16, **timing}), file=file)
        peer = self.theirs(
            server, "--input-file", peer_trace, "--custom-dataset-type", "mooncake_trace", "--fixed-schedule"
        )
        return peer, self.ours(server, make_trace(self.folder / "chains.jsonl", shape))


def lateness(contest: Contest) -> None:
    cases = [
        ("8 sessions", 8, 150, 128, (5, 5)),
        ("8 sessions of 124,480 tokens", 8, 150, 124_480, (5, 5)),
        ("256 sessions", 256, 60, 128, (None, 50)),
    ]
    early = np.zeros(2, int)
    for together, (name, sessions, turns, tokens, targets) in product((False, True), cases):
        name += ", started together" * together
        pair = contest.chains(sessions, turns, tokens, f"--ttft-ms {_DELAY_MS}", together=together)
        peer, own = (seen.lateness_ms() for seen in pair)
        for rank, target in zip((50, 99), targets, strict=True):
            theirs_ms, ours_ms = np.percentile(peer, rank), np.percentile(own, rank)
            ratio = verdict(theirs_ms / ours_ms, target) if target else f"{theirs_ms / ours_ms:.0f}x"
            row(f"Lateness p{rank}, {name}", f"{theirs_ms:,.2f} ms", f"{ours_ms:.2f} ms", ratio)
        early += [(peer < 0).sum(), (own < 0).sum()]
    row("Early starts in all of these", *early, "")


def throughput(contest: Contest) -> None:
    for unit, output, peer_count, turns, target in (("requests", 16, 3000, 600, 15), ("chunks", 1000, 400, 40, 10)):
        peer = contest.theirs(
            "",
            "--isl",
            128,
            "--osl",
            output,
            "--num-dataset-entries",
            100,
            "--concurrency",
            64,
            "--request-count",
            peer_count,
        )
        trace = make_trace(
            contest.folder / "flat.jsonl", f"chains --plays 64 --turns {turns} --delay-ms 0 --output-tokens {output}"
        )
        own = contest.ours("", trace)
        theirs, ours = (seen.per_second(chunks=unit == "chunks") for seen in (peer, own))
        row(f"Most {unit} a second", f"{theirs:,.0f}", f"{ours:,.0f}", verdict(ours / theirs, target))


def launch(contest: Contest, run: str) -> None:
    theirs_s, ours_s = (seen.first_request_s() for seen in contest.chains(8, 10, 128, ""))
    row(f"Launch to first request, {run}", f"{theirs_s:.1f} s", f"{ours_s:.2f} s", verdict(theirs_s / ours_s, 8))


def real_plays(contest: Contest, plays: Path, run: str) -> None:
    options = (
        "--custom-dataset-type",
        "weka_trace",
        "--no-fixed-schedule",
        "--ignore-trace-delays",
        "--concurrency",
        10,
    )
    peer = contest.theirs("", "--input-file", plays, *options, "--num-conversations", 10, memory=True)
    own = contest.ours("", plays, "--time-scale", 0, "--lanes", 10, memory=True)
    theirs_s, ours_s = peer.first_request_s(), own.first_request_s()
    row(f"50 Weka plays: first request, {run}", f"{theirs_s:.1f} s", f"{ours_s:.2f} s", verdict(theirs_s / ours_s, 20))
    theirs_mb, ours_mb = peer.cost.peak_mb, own.cost.peak_mb
    row(
        f"50 Weka plays: peak memory, {run}",
        f"{theirs_mb:,.0f} MB",
        f"{ours_mb:,.0f} MB",
        verdict(theirs_mb / ours_mb, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiperf", required=True, help="the aiperf program, in an environment of its own")
    parser.add_argument("--weka", type=Path, required=True, help="a folder of at least 50 Weka plays")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(arguments.aiperf, Path(folder))
        heading("As the server saw it", "AIPerf", "dagreplay", "Better by")
        lateness(contest)
        throughput(contest)
        (plays := contest.folder / "plays").mkdir()
        for path in sorted(arguments.weka.glob("*.json"))[:50]:
            (plays / path.name).write_bytes(path.read_bytes())
        for run in ("first run", "same input again"):  # AIPerf caches the prompts that it has built.
            launch(contest, run)
            real_plays(contest, plays, run)


if __name__ == "__main__":
    main()
