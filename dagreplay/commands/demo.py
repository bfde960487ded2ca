"""`demo`: the whole loop, with no file, network or GPU."""

from pathlib import Path
from typing import Any

import attrs

from dagreplay.analysis.comparison import Comparison, compare
from dagreplay.commands.run import run
from dagreplay.commands.simulate import simulate
from dagreplay.reporting.page import report
from dagreplay.runs.run import Run
from dagreplay.runs.verification import Verification, verify
from dagreplay.runs.writer import check_folder, new_folder
from dagreplay.serving.endpoint import serve
from dagreplay.support.basics import PathLike
from dagreplay.support.display import Displayable, Table
from dagreplay.support.ownership import DEMO_RUNS, DEMO_TRACE, REPORT, is_demo, is_report
from dagreplay.traces.example import example_trace
from dagreplay.traces.writer import convert
from graphcore.errors import InputError

_SERVER = {"block_tokens": 16, "step": {"base_ms": 8, "token_ms": 0.03, "context_ms": 0.0001}}
_LANES = 3


@attrs.frozen(repr=False)
class Demo(Displayable):
    simulated: Run
    live: Run
    verifications: tuple[Verification, Verification]
    comparison: Comparison
    trace_file: Path
    page: Path

    @property
    def exit_code(self) -> int:
        return max(result.exit_code for result in (self.simulated, self.live, *self.verifications))

    def to_dict(self) -> dict[str, Any]:
        return {
            "simulated": self.simulated.to_dict(),
            "live": self.live.to_dict(),
            "verified": all(self.verifications),
            "comparison": self.comparison.to_dict(),
            "trace": str(self.trace_file),
            "report": str(self.page),
        }

    def tables(self) -> list[Table]:
        title = "One trace of agents with subagents, simulated and then run live over HTTP on the same server model"
        verdicts = [
            (name, verification.verdict if not result.exit_code else result.manifest.verdict)
            for name, result, verification in zip(
                ("simulated", "live"), (self.simulated, self.live), self.verifications, strict=True
            )
        ]
        onward = [
            ("report", str(self.page)),
            ("try next", f"dagreplay explain {self.live.folder}"),
            ("", f"dagreplay simulate {self.trace_file} --lanes 4 --set replicas=2"),
        ]
        rows = [row[:4] for row in self.comparison.headlines().rows]  # Neither run is meant to be the better.
        side_by_side = Table(title=title, header=("", "simulated", "live", "change"), rows=rows)
        return [side_by_side, Table(rows=verdicts), Table(rows=onward)]


def demo(out: PathLike | None = None, *, overwrite: bool = False) -> Demo:
    """Simulate an example, run it live on an embedded loopback server, verify and compare both, and write a report."""
    folder = new_folder("demo") if out is None else Path(out)
    for name in DEMO_RUNS:
        check_folder(folder / name, overwrite=overwrite)
    for name, is_ours in ((DEMO_TRACE, is_demo(folder)), (REPORT, is_report(folder / REPORT))):
        if (folder / name).exists() and not is_ours:
            raise InputError(
                f"{folder / name} is not from an earlier demo, so it is never replaced. Choose another --out."
            )
    trace = example_trace(6, turns=4).transform(token_scale=0.04, max_idle_s=2, time_scale=0.03, floors="roots")
    trace_file = convert(trace, folder / DEMO_TRACE, overwrite=overwrite)
    simulated = simulate(trace, folder / "simulated", server=_SERVER, lanes=_LANES, overwrite=overwrite)
    with serve(_SERVER) as endpoint:
        live = run(trace, folder / "live", url=endpoint.url, lanes=_LANES, overwrite=overwrite)
    page = report(simulated, live, out=folder / REPORT, overwrite=overwrite)
    return Demo(simulated, live, (verify(simulated), verify(live)), compare(simulated, live), trace_file, page)
