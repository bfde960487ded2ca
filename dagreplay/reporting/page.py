"""`report`: one offline HTML page for a run, several runs, a sweep or a plan."""

from pathlib import Path

from dagreplay.capacity.sweep_result import Sweep, load_sweep
from dagreplay.planning.result import Plan, load_plan
from dagreplay.reporting.comparison_page import comparison_page
from dagreplay.reporting.plan_page import plan_page
from dagreplay.reporting.run_page import run_page
from dagreplay.reporting.sweep_page import sweep_page
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.support.basics import PathLike
from dagreplay.support.output import replacing
from dagreplay.support.ownership import COMPARISON, REPORT, is_report, kind_of, require_replaceable
from dagreplay.traces.detection import require_no_trace
from graphcore.errors import InputError


def report(
    subject: RunLike | Sweep | Plan, *others: RunLike, out: PathLike | None = None, overwrite: bool = False
) -> Path:
    """Write one self-contained page for a run, a sweep or a plan, or for any number of `others` against a run.

    By default it goes into the last folder. It replaces an earlier report, and nothing else unasked.
    """
    runs: list[Run] = []
    if isinstance(subject, Plan) or (not isinstance(subject, Run | Sweep) and kind_of(Path(subject)) == "plan"):
        if others:
            raise InputError("A plan cannot be compared with a run. Name runs, or the plan alone.")
        plan = subject if isinstance(subject, Plan) else load_plan(subject)
        path, content = plan.folder / REPORT, plan_page(plan)
    elif isinstance(subject, Sweep) or (not isinstance(subject, Run) and kind_of(Path(subject)) == "sweep"):
        if others:
            raise InputError("A sweep cannot be compared with a run. Name runs, or the sweep alone.")
        sweep = subject if isinstance(subject, Sweep) else load_sweep(subject)
        path, content = sweep.folder / REPORT, sweep_page(sweep)
    else:
        runs = [load_run(run) for run in (subject, *others)]
        path = runs[-1].folder / (COMPARISON if others else REPORT)
        content = comparison_page(runs) if others else run_page(runs[0])
    path = path if out is None else Path(out)
    require_replaceable(
        path, overwrite=overwrite or is_report(path), inputs=[f for run in runs for f in run.source_files]
    )
    require_no_trace(path)
    with replacing(path, private=any(run.manifest.private for run in runs)) as file:
        file.write(content)
    return path
