"""Loads a gigabyte of agent logs of each kind, whole and for its first plays."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.make_logs import make_logs
from benchmarks.measure import DAGREPLAY, heading, median_cost, row

_LOAD = "import dagreplay, sys; dagreplay.load(sys.argv[1])"


def _cells(folder: Path) -> list[str]:
    commands: list[list[object]] = [
        [sys.executable, "-c", _LOAD, folder],
        [*DAGREPLAY, "inspect", folder],
        [*DAGREPLAY, "inspect", folder, "--plays", 6],
    ]
    size_mb = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    costs = [median_cost(command, 3) for command in commands]
    return [f"{size_mb:,.0f} MB", *(f"{cost.seconds:.2f} s, {cost.peak_mb:,.0f} MB" for cost in costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="further folders to time, such as one of Weka plays")
    folders = parser.parse_args().folders
    heading("Input", "Size", "`load`", "`inspect`", "`inspect --plays 6`")
    with tempfile.TemporaryDirectory() as scratch:
        for agent, name in (("claude-code", "Claude Code"), ("codex", "Codex")):
            row(f"{name}, 700 plays", *_cells(logs := make_logs(Path(scratch, agent), agent, 700, 150)))
            shutil.rmtree(logs)
    for folder in folders:
        row(folder.name, *_cells(folder))


if __name__ == "__main__":
    main()
