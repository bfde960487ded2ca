"""The simulator beside NVIDIA's aisimulate: same work, same server, whole process, both writing records."""

import argparse
import json
import tempfile
from pathlib import Path

import attrs

from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, Cost, heading, median_cost, row, verdict

_SERVER = "replicas = 8\nkv_blocks = {blocks}\n[step]\nprefill_ms = 20\ndecode_ms = 10\n"
_PRESET_STEP = (
    "prefill_ms=0",
    "decode_ms=0",
    "base_ms=9.691",
    "token_ms=0.02875",
    "attention_ms=1.701e-6",
    "context_ms=2.118e-5",
)


@attrs.frozen
class Work:
    name: str
    trace: Path
    peer_source: dict[str, object]
    lanes: int | None
    blocks: int
    thrashing_blocks: int
    target: float


def ours(work: Work, folder: Path, runs: int, *options: object) -> Cost:
    (server := folder / "server.toml").write_text(_SERVER.format(blocks=work.blocks))
    lanes = ["--lanes", work.lanes] if work.lanes else []
    command = [*DAGREPLAY, "simulate", work.trace, "--server", server, "--out", folder / "ours", "--overwrite"]
    return median_cost([*command, *lanes, *options], runs)


def peer_workers(replicas: int, blocks: int) -> dict[str, object]:
    return {
        "parallelism": {"replicas": replicas},
        "scheduler": {"max_sequences": 256},
        "kv_cache": {"block_size": 64, "capacity": {"type": "fixed", "blocks": blocks}},
        "timing": {"type": "fixed", "prefill_ms": 20.0, "decode_ms": 10.0},
    }


def peer_command(
    python: str, folder: Path, trace: Path, source: dict[str, object], lanes: int | None, engine: dict[str, object]
) -> list[object]:
    """It writes theirs.jsonl in the folder."""
    config = {
        "traffic": {
            "source": {"type": "trace", "paths": [str(trace)], **source},
            "load": {"type": "trace_timestamps", **({"agentic_lanes": lanes} if lanes else {})},
        },
        "engine": {
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "context_length": 1_048_576,
            **engine,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    return [python, Path(__file__).with_name("aisimulate_runner.py"), folder / "config.json", folder / "theirs.jsonl"]


def theirs(work: Work, folder: Path, runs: int, python: str) -> Cost:
    engine: dict[str, object] = {"mode": "aggregated", "workers": {"aggregated": peer_workers(8, work.blocks)}}
    return median_cost(peer_command(python, folder, work.trace, work.peer_source, work.lanes, engine), runs)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of an environment that has aisimulate")
    parser.add_argument("--weka", type=Path, required=True, help="a folder of Weka plays without subagent entries")
    parser.add_argument("--mooncake", type=Path, required=True, help="conversation_trace.jsonl")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), arguments.runs
        agents = make_trace(folder / "agents.jsonl", "agents --plays 5000 --prompt-tokens 256 --output-tokens 100")
        works = [
            Work("Weka plays, 16 lanes", arguments.weka, {"format": "weka"}, 16, 20_000, 13_500, 10),
            Work(
                "Mooncake conversation",
                arguments.mooncake,
                {"format": "mooncake", "block_size": 512},
                None,
                7000,
                2100,
                3,
            ),
            Work(
                "Synthetic agents, 64 lanes",
                agents,
                {"format": "agentic_mooncake", "block_size": 64},
                64,
                20_000,
                40,
                2,
            ),
        ]
        heading("Work, on 8 replicas", "Requests", "aisimulate", "dagreplay", "Faster by")
        base_s = []
        for work in works:
            peer, own = theirs(work, folder, runs, arguments.peer_python), ours(work, folder, runs)
            requests = _count_lines(folder / "ours/records.jsonl")
            if requests != _count_lines(folder / "theirs.jsonl"):
                raise RuntimeError(f"{work.name}: the two did not simulate the same requests")
            costs = (f"{cost.seconds:.2f} s, {cost.peak_mb:,.0f} MB" for cost in (peer, own))
            row(work.name, f"{requests:,}", *costs, verdict(peer.seconds / own.seconds, work.target))
            base_s.append(own.seconds)
        heading("Time against the above", *(work.name for work in works))
        variants = {
            "a preset's coefficients": [f"step.{setting}" for setting in _PRESET_STEP],
            **{f"router {router}": [f"router={router}"] for router in ("least-loaded", "session", "prefix")},
            "a pool that thrashes": ["kv_blocks={small}"],
            "that, with a host tier": ["kv_blocks={small}", "host_blocks=50000"],
            "80 replicas": ["replicas=80"],
        }
        for label, settings in variants.items():
            costs_s = [
                ours(
                    work, folder, runs, *(f"--set={item.format(small=work.thrashing_blocks)}" for item in settings)
                ).seconds
                for work in works
            ]
            row(label, *(f"{cost / base:.2f}x" for cost, base in zip(costs_s, base_s, strict=True)))
        tenfold_s = [
            ours(work, folder, 1, "--repeat", 10, *([] if work.lanes else ["--set=replicas=80"])).seconds
            for work in works
        ]
        row("ten times the plays", *(f"{cost / base:.2f}x" for cost, base in zip(tenfold_s, base_s, strict=True)))


if __name__ == "__main__":
    main()
