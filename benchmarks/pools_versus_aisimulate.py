"""Separate pools and speculation beside NVIDIA's aisimulate, with fixed step times and round-robin routing."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import attrs
import polars as pl

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import heading, measure, row
from benchmarks.versus_aisimulate import peer_command, peer_workers

_KV_BYTES_PER_TOKEN = 131_072


@attrs.frozen
class Work:
    name: str
    trace: Path
    peer_source: dict[str, object]
    lanes: int | None
    blocks: int


@attrs.frozen
class Layout:
    name: str
    keys: dict[str, Any]
    peer_engine: dict[str, object]


def pools(prefill: int, decode: int, blocks: int, gb_per_s: float) -> Layout:
    return Layout(
        f"{prefill} + {decode}, {gb_per_s:g} GB/s",
        {"replicas": decode, "prefill.replicas": prefill, "transfer.gb_per_s": gb_per_s},
        {
            "mode": "disaggregated",
            "kv_transfer": {"bytes_per_token": _KV_BYTES_PER_TOKEN, "bandwidth_gb_per_second": gb_per_s},
            "workers": {"prefill": peer_workers(prefill, blocks), "decode": peer_workers(decode, blocks)},
        },
    )


def speculating(replicas: int, blocks: int) -> Layout:
    """aisimulate draws whether each draft is accepted, given that the one before it was."""
    chance, drafts = 0.7, 3
    rate = sum(chance**place for place in range(1, drafts + 1)) / drafts
    drawn = {"kind": "ngram", "num_speculative_tokens": drafts, "acceptance_rates": [chance] * drafts}
    return Layout(
        f"{replicas}, with {drafts} drafts",
        {"replicas": replicas, "speculation": {"draft_tokens": drafts, "acceptance_rate": rate}},
        {"speculation": drawn, "workers": {"aggregated": peer_workers(replicas, blocks)}},
    )


def compare(work: Work, layout: Layout, folder: Path, python: str) -> None:
    measure(peer_command(python, folder, work.trace, work.peer_source, work.lanes, layout.peer_engine))
    theirs = pl.read_ndjson(folder / "theirs.jsonl", schema=dict.fromkeys(("ttft_ms", "e2e_latency_ms"), pl.Float64))
    server = {"kv_blocks": work.blocks, "kv_bytes_per_token": _KV_BYTES_PER_TOKEN}
    server_keys = {**server, "step": {"prefill_ms": 20, "decode_ms": 10}, **layout.keys}
    ours = dagreplay.simulate(work.trace, folder / "ours", server=server_keys, lanes=work.lanes, overwrite=True).records
    if len(ours) != len(theirs):
        raise RuntimeError(f"{work.name}: the two did not simulate the same requests")
    # The two simulators differ in whether a transfer can wait for a link, so that wait is shown.
    alone_ms = pl.col("transferred_tokens") * _KV_BYTES_PER_TOKEN / layout.keys.get("transfer.gb_per_s", 1) / 1e6
    link_wait = (pl.col("transfer_ns") / 1e6 - alone_ms).mean()
    *means_ms, link_wait_ms = ours.select(pl.col("ttft_ms", "latency_ms").mean(), link_wait).row(0)
    cells = [
        f"{own:,.1f} / {peer:,.1f} ({own / peer - 1:+.1%})"
        for own, peer in zip(means_ms, theirs.mean().row(0), strict=True)
    ]
    row(work.name, layout.name, *cells, "" if link_wait_ms is None else f"{link_wait_ms:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of an environment that has aisimulate")
    parser.add_argument("--weka", type=Path, required=True, help="a folder of Weka plays without subagent entries")
    parser.add_argument("--mooncake", type=Path, required=True, help="conversation_trace.jsonl")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        agents = make_trace(folder / "agents.jsonl", "agents --plays 200 --prompt-tokens 2048 --output-tokens 50")
        (weka := folder / "weka").mkdir()
        for file in sorted(arguments.weka.glob("*.json"))[:20]:  # With pools, aisimulate needs minutes for all.
            shutil.copy(file, weka)
        works = [
            Work("Synthetic agents, 32 lanes", agents, {"format": "agentic_mooncake", "block_size": 64}, 32, 2000),
            Work("Mooncake conversation", arguments.mooncake, {"format": "mooncake", "block_size": 512}, None, 7000),
            Work("20 Weka plays, 8 lanes", weka, {"format": "weka"}, 8, 20_000),
        ]
        heading("Work", "Replicas", "Mean TTFT, ms", "Mean latency, ms", "Our wait for a link, ms")
        for work in works:
            layouts = pools(2, 4, work.blocks, 400), pools(2, 4, work.blocks, 50), speculating(4, work.blocks)
            for layout in layouts:
                compare(work, layout, folder, arguments.peer_python)


if __name__ == "__main__":
    main()
