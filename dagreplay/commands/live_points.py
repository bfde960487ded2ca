"""Measures a sweep's points on a real server: one at a time, each as a run of its own."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
from msgspec.structs import replace

from dagreplay.capacity.point import Point
from dagreplay.capacity.reduction import row_of
from dagreplay.capacity.rows import PointRow, failed_row
from dagreplay.capacity.sweep_folder import POINT_RUNS, SweepManifest
from dagreplay.capacity.sweep_result import remark
from dagreplay.commands.run import options_without_secrets, run_loaded
from dagreplay.runs.run import Run
from dagreplay.runs.summary import CLIENT_BOUND_LATENESS_MS
from dagreplay.support.basics import as_stored, log
from dagreplay.support.display import format_ms, format_number
from dagreplay.traces.trace import Trace
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.transforms import TraceOptions
from live.options import LiveOptions

_FROZEN_CAUTION = "Frozen inputs take no salt, so each point after the first may be answered from the server's cache."


@attrs.define
class LivePool:
    trace: Trace
    live: LiveOptions
    folder: Path
    owns_runs: bool
    """Whether a run that is in a point's place is this sweep's own, from an attempt that was interrupted."""
    has_run: bool
    """Whether any point has been measured, in this attempt or an earlier one."""

    def evaluate(self, points: Sequence[Point]) -> Iterator[tuple[int, PointRow]]:
        for position, point in enumerate(points):
            log.info(f"Measuring {point.name}.")
            try:
                run = self._run(point, overwrite=self.owns_runs)
                if run.manifest.client_stall_ns:
                    log.warning("The client was stalled, so this point is measured once more.")
                    run = self._run(point, overwrite=True)
            except InputError as error:
                if not self.has_run:  # Then the options are at fault, and no other point would do better.
                    raise
                row = failed_row(str(error))
            else:
                self.has_run, row = True, _row(run, point)
            figures = f"{format_number(row.requests_per_s)} requests/s, TTFT p90 {format_ms(row.ttft_p90_ms)}"
            log.info(f"{point.name}: {row.error if row.status == 'failed' else figures} {remark(row)}".strip())
            yield position, row

    def close(self) -> None:
        """Each run has closed its own connections."""

    def _run(self, point: Point, *, overwrite: bool) -> Run:
        trace = self.trace if point.shaping == TraceOptions() else self.trace.after(point.shaping)
        live = attrs.evolve(self.live, salt=f"{self.live.salt}-{secrets.token_hex(4)}")
        out = self.folder / POINT_RUNS / point.name
        return run_loaded(trace, out, live, point.options, point.targets, overwrite=overwrite)


def as_live(manifest: SweepManifest, live: LiveOptions, graph: Graph) -> SweepManifest:
    options = as_stored(options_without_secrets(live))
    del options["salt"]
    cautions = [_FROZEN_CAUTION] * bool(graph.frozen_inputs)
    return replace(
        manifest,
        mode="live",
        server={"description": ", ".join(options.pop("urls"))},
        options=manifest.options | options,
        cautions=manifest.cautions + cautions,
    )


def _row(run: Run, point: Point) -> PointRow:
    manifest = run.manifest
    if manifest.first_failure and not run.counts["ok"]:  # As when the server is down. A resumed sweep tries again.
        return failed_row(f"No request of {point.name} succeeded. First failure: {manifest.first_failure}")
    row = row_of(
        run.recorded_tally(),
        manifest.origin_perf_ns,
        manifest.replay,
        point.targets,
        manifest.ending(),
        manifest.replicas,
    )
    row.status = "errors" if manifest.outcome == "failed" else "ok"  # It knows of --loose-lengths.
    row.run = f"{POINT_RUNS}/{point.name}"
    row.lateness_p99_ms = lateness["p99"] if (lateness := run.metrics["lateness_ms"]) else None
    if view := run.server_view:
        row.mean_waiting = view["mean_waiting"]
        row.preemptions = None if view["preemptions"] is None else round(view["preemptions"])
    if manifest.outcome == "failed" or manifest.client_stall_ns:
        row.error = f"{point.name}: {manifest.verdict}. {manifest.first_failure or ''}".strip()
    elif (row.lateness_p99_ms or 0) > CLIENT_BOUND_LATENESS_MS:
        row.error = "The client was a bottleneck at some points (see lateness_p99_ms in sweep.csv). Add --workers."
    return row
