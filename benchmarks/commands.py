"""Each command as a whole process, and its Python function in a warm one, on inputs of each size."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, measure, median_cost, row

Case = tuple[str, Callable[[], object]]


def _cases(trace: Path) -> dict[str, Case]:
    return {
        "`inspect`": (f"inspect {trace}", lambda: dagreplay.inspect(trace)),
        "`convert`": (f"convert {trace} --out new/v2.jsonl", lambda: dagreplay.convert(trace, "new/v2.jsonl")),
        "`simulate`, fixed": (
            f"simulate {trace} --server fixed --out new",
            lambda: dagreplay.simulate(trace, "new", server="fixed"),
        ),
        "`simulate`, 16 lanes": (
            f"simulate {trace} --lanes 16 --out new",
            lambda: dagreplay.simulate(trace, "new", lanes=16),
        ),
        "`verify`": ("verify run", lambda: dagreplay.verify("run")),
        "`explain`": ("explain run", lambda: dagreplay.explain("run")),
        "`compare`": ("compare run run", lambda: dagreplay.compare("run", "run").to_dict()),
        "`report`": ("report run", lambda: dagreplay.report("run")),
        "`export`, Parquet": (
            "export run --to parquet --out new/x",
            lambda: dagreplay.export("run", "parquet", out="new/x"),
        ),
        "`export`, Perfetto": (
            "export run --to perfetto --out new/x",
            lambda: dagreplay.export("run", "perfetto", out="new/x"),
        ),
        "`export`, AIPerf": ("export run --to aiperf --out new", lambda: dagreplay.export("run", "aiperf", out="new")),
        "`calibrate`": ("calibrate run", lambda: dagreplay.calibrate("run")),
    }


def _seconds(function: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def _column(trace: Path) -> dict[str, str]:
    dagreplay.simulate(trace, "run", lanes=16, overwrite=True)
    cells = {}
    for name, (arguments, function) in _cases(trace).items():
        cost = measure([*DAGREPLAY, *arguments.split()])
        shutil.rmtree("new", ignore_errors=True)
        cells[name] = f"{cost.seconds:.2f} / {_seconds(function):.2f} s, {cost.peak_mb:,.0f} MB"
        shutil.rmtree("new", ignore_errors=True)
        os.sync()  # Or the next command pays for this one's writes.
    return cells | {"report size": f"{Path('run/report.html').stat().st_size / 1e6:.1f} MB"}


def _write_journal(commits: int) -> None:
    with dagreplay.Journal("journal.db") as journal:
        for agent in range(commits // 50):
            messages = [{"role": "system", "content": "rules " * 300}]
            for turn in range(50):
                messages.append({"role": "user", "content": f"{agent} {turn} " + "question " * 30})
                journal.commit(f"{agent}:{turn}", f"agent-{agent}", None, {"model": "m", "messages": messages})
                messages.append({"role": "assistant", "content": f"{agent} {turn} " + "answer " * 30})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weka", type=lambda name: Path(name).resolve(), required=True, help="a folder of Weka plays")
    weka = parser.parse_args().weka
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("weka").symlink_to(weka)
        traces = {
            f"{20 * n:,} requests": make_trace(Path(f"{n}.jsonl"), f"agents --plays {n} --seed 77")
            for n in (50, 5000, 50_000)
        }
        _column(make_trace(Path("warm.jsonl"), "agents --plays 20"))
        columns = {name: _column(trace) for name, trace in {"Weka plays": Path("weka"), **traces}.items()}
        heading("Command / function, peak memory", *columns)
        for name in columns["Weka plays"]:
            row(name, *(column[name] for column in columns.values()))
        heading("Other", "Time")
        row("`dagreplay --help`", f"{median_cost([*DAGREPLAY, '--help'], 5).seconds:.2f} s")
        row("`dagreplay demo`", f"{measure([*DAGREPLAY, 'demo']).seconds:.1f} s")
        row("`load` of the Weka plays", f"{_seconds(lambda: dagreplay.load(weka)):.2f} s")
        grid = "--vary lanes=4,8,16,32 --vary replicas=2,8 --vary router=round-robin,session,prefix"
        row("`sweep` of 24 points over them", f"{measure([*DAGREPLAY, 'sweep', weka, *grid.split()]).seconds:.1f} s")
        row("100,000 `Journal.commit` calls", f"{_seconds(lambda: _write_journal(100_000)):.1f} s")
        row("`load` of that journal, every digest checked", f"{_seconds(lambda: dagreplay.load('journal.db')):.1f} s")


if __name__ == "__main__":
    main()
