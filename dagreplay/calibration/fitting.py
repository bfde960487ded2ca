"""`calibrate`: fits a server file's step coefficients to a run.

A regression on the records gives a first estimate. It is then applied to simulations of the same
run, where the truth is known, and what it gets wrong there is taken off the estimate.
"""

import os
from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path

import attrs
import msgspec
import numpy as np
import polars as pl

from dagreplay.calibration.result import REPLAYS, Calibration
from dagreplay.calibration.step_fit import Solver, as_step
from dagreplay.calibration.step_regression import equations
from dagreplay.runs.frames import schema_of
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.server_files.loading import ServerLike, Settings, load_scenario
from dagreplay.server_files.writing import to_toml
from dagreplay.support.basics import PathLike
from dagreplay.support.collector import collector_paused
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from dagreplay.support.progress import progress_bar
from graphcore.errors import InputError
from graphcore.graph import Graph, Play
from graphcore.options import ReplayOptions
from graphcore.oversize import find_oversize
from graphcore.record import Record
from graphcore.transforms import TraceOptions, apply_options
from graphcore.units import NS_PER_MS, NS_PER_S
from sim.config import Batching, Step
from sim.driver import ORIGIN_NS, simulate_graph
from sim.scenario import Scenario

_HELD_OUT_EVERY = 4
_ROUNDS, _ROUNDS_AVERAGED = 16, 8
_REQUESTS_USED = 10_000
_FEWEST_REQUESTS = 6


def calibrate(
    run: RunLike,
    out: PathLike | None = None,
    *,
    server: ServerLike = None,
    settings: Settings | None = None,
    overwrite: bool = False,
) -> Calibration:
    """Fit the `[step]` coefficients of `server` to a run, and write the fitted file to `out` if it predicts well.

    Every fourth play is held out of the fit to measure that. A poor fit raises nothing: see `exit_code`.
    """
    base = load_scenario(server, settings).config
    if not isinstance(base, Batching):
        raise InputError("Only the batching model has step coefficients. Give --server a preset or a batching file.")
    if out is not None:
        base_file = [Path(server).expanduser()] if isinstance(server, str | os.PathLike) else []
        require_replaceable(Path(out), overwrite=overwrite, inputs=base_file)
    calibration = _Calibrator(load_run(run), base).fit()
    if out is None or calibration.exit_code:
        return calibration
    vague = (
        f"# Not determined by that run: {', '.join(calibration.undetermined)}.\n" if calibration.undetermined else ""
    )
    with replacing(Path(out)) as file:
        file.write(f"# Fitted by dagreplay calibrate; held-out error {calibration.error:.1%}.\n{vague}".encode())
        file.write(to_toml(calibration.config).encode())
    return attrs.evolve(calibration, path=Path(out))


def _requests(records: pl.DataFrame, origin_ns: int) -> pl.DataFrame:
    def since_origin_ms(event: str) -> pl.Expr:
        return (pl.col(f"{event}_perf_ns") - origin_ns) / NS_PER_MS

    return (
        records.filter(pl.col("status") == "ok", pl.col("first_token_perf_ns").is_not_null())
        .filter(pl.col("client_stall_ns").is_null())
        .select(
            "request_id",
            "play_id",
            "replica",
            start=since_origin_ms("start") + pl.col("connect_ns").fill_null(0) / NS_PER_MS,
            first=since_origin_ms("first_token"),
            last=since_origin_ms("last_token"),
            prompt=pl.coalesce("usage_prompt_tokens", "input_length"),
            output=pl.coalesce("usage_completion_tokens", "output_length"),
            cached="usage_cached_tokens",
        )
        .drop_nulls(["prompt", "output"])
    )


def _simulated(graph: Graph, scenario: Scenario, options: ReplayOptions) -> pl.DataFrame:
    records: list[Record] = []
    with collector_paused():
        simulate_graph(graph, scenario, options, lambda _, record: records.append(record))
    rows = pl.DataFrame([msgspec.structs.astuple(record) for record in records], schema_of(Record), orient="row")
    return _requests(rows, ORIGIN_NS)


class _Calibrator:
    def __init__(self, run: Run, base: Batching) -> None:
        self._run, self._base = run, base
        self._notes: list[str] = []
        manifest = run.manifest
        plays = max(2 * (manifest.replay.lanes or 1), bisect_left(run.graph.first_index, _REQUESTS_USED))
        self._graph, _ = apply_options(run.graph, TraceOptions(plays=plays))
        cut_off_s = (manifest.cut_off.at_perf_ns - manifest.origin_perf_ns) / NS_PER_S if manifest.cut_off else None
        self._options = ReplayOptions(lanes=manifest.replay.lanes, on_error="continue", duration_s=cut_off_s or None)
        observed = _requests(run.records, manifest.origin_perf_ns)
        answered = set(observed["play_id"])
        play_ids = [play.id for play in self._graph.plays if play.id in answered]
        if len(play_ids) < 2 or len(observed) < _FEWEST_REQUESTS:
            raise InputError(
                f"{run.folder} has {len(observed)} ok requests with token times, in {len(play_ids)} plays. A fit "
                f"needs {_FEWEST_REQUESTS} in two plays, since one is held out. Run more, for example with --repeat 4."
            )
        self._held_out = play_ids[min(len(play_ids), _HELD_OUT_EVERY) - 1 :: _HELD_OUT_EVERY]
        self._fitted_plays = sorted(set(play_ids) - set(self._held_out))
        until_ms = observed.filter(pl.col("play_id").is_in(play_ids))["last"].max()
        observed = observed.filter(pl.col("start") <= until_ms)
        self._arrivals = _on_observed_arrivals(run.graph, observed)
        if oversize := find_oversize(self._arrivals, base.largest_request_tokens):
            raise InputError(
                f"The base is smaller than the server that ran. {oversize.cause} Raise context_tokens or kv_blocks."
            )
        self._observed = self._completed(observed)

    def fit(self) -> Calibration:
        measured = equations(self._marked(self._observed), self._base)
        if not len(measured.observed_ms):
            raise InputError(f"{self._run.folder}: its requests took no measurable time, so there is nothing to fit.")
        solver = Solver.of(measured, self._base.step)
        estimates = [solver.first_estimate()]
        with progress_bar("Fitting", _ROUNDS) as show:
            for done in range(_ROUNDS):
                simulated = equations(self._marked(self._replayed(as_step(estimates[-1]))), self._base)
                estimates.append(solver.corrected(estimates[-1], simulated))
                show(done)
        fitted = np.mean(estimates[-_ROUNDS_AVERAGED:], axis=0)
        config = msgspec.structs.replace(self._base, step=as_step(fitted))
        held_out = {name: self._errors(self._replayed(config.step, as_graph=name == "whole_trace")) for name in REPLAYS}
        return Calibration(config, self._base.step, solver.undetermined(fitted), held_out, self._notes)

    def _marked(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Held-out plays still load the server, but give no equation."""
        return requests.with_columns(fit=pl.col("play_id").is_in(self._fitted_plays))

    def _completed(self, observed: pl.DataFrame) -> pl.DataFrame:
        """Fills in what the server did not report, by simulating the base file on the observed arrivals."""
        server, replicas = self._run.manifest.server, self._base.replicas
        seen_replicas = len(server["endpoints"]) if "endpoints" in server else server.get("replicas", 1)
        if seen_replicas > replicas:
            raise InputError(
                f"The run used {seen_replicas} replicas or URLs, but the base has {replicas}. "
                f"Add --set replicas={seen_replicas}."
            )
        placed = seen_replicas == replicas
        if not placed:
            self._notes.append(
                "The run does not show which replica served each request; that was taken from simulating the base file."
            )
        if observed["cached"].has_nulls():
            self._notes.append(
                "The server did not report cached tokens; they were taken from simulating the base file."
            )
        if not self._notes:
            return observed
        scenario = _with_placement(self._base, observed) if placed else Scenario(self._base)
        guessed = _simulated(self._arrivals, scenario, ReplayOptions())
        joined = observed.join(guessed.select("request_id", "replica", "cached"), on="request_id", suffix="_guess")
        return self._require_some(joined).with_columns(
            replica="replica_guess", cached=pl.coalesce("cached", "cached_guess")
        )

    def _replayed(self, step: Step, *, as_graph: bool = False) -> pl.DataFrame:
        """Each request at its observed start or, with `as_graph`, whenever the trace makes it due."""
        scenario = _with_placement(msgspec.structs.replace(self._base, step=step), self._observed)
        graph, options = (self._graph, self._options) if as_graph else (self._arrivals, ReplayOptions())
        return self._require_some(_simulated(graph, scenario, options))

    def _require_some(self, simulated: pl.DataFrame) -> pl.DataFrame:
        if simulated.is_empty():
            raise InputError("Too little of the run finished before it was cut off. Calibrate on a longer one.")
        return simulated

    def _errors(self, predicted: pl.DataFrame) -> dict[str, float]:
        held = self._observed.filter(pl.col("play_id").is_in(self._held_out))
        pairs = self._require_some(held.join(predicted, on="request_id", suffix="_fit"))
        latency, ttft = pl.col("last") - pl.col("start"), pl.col("first") - pl.col("start")
        latency_fit, ttft_fit = pl.col("last_fit") - pl.col("start_fit"), pl.col("first_fit") - pl.col("start_fit")
        return pairs.select(
            plays=pl.col("play_id").n_unique(),
            requests=pl.len(),
            median_latency_error=(latency_fit / latency - 1).abs().median(),
            mean_latency_error=latency_fit.mean() / latency.mean() - 1,
            mean_ttft_error=ttft_fit.mean() / ttft.mean() - 1,
        ).row(0, named=True)


def _on_observed_arrivals(graph: Graph, observed: pl.DataFrame) -> Graph:
    """Each request as a play of its own, which starts when it really did."""
    arrivals = observed.sort("start", maintain_order=True).select("request_id", "play_id", "start").rows()
    indexes = [graph.index_of[request_id] for request_id, _, _ in arrivals]
    plays = []
    for index, (_, play_id, start_ms) in zip(indexes, arrivals, strict=True):
        request = msgspec.structs.replace(graph.requests[index], edges=(), not_before_ns=round(start_ms * NS_PER_MS))
        plays.append(Play(play_id, (request,), 0))
    return Graph(tuple(plays), graph.prompts.select(indexes))


def _with_placement(config: Batching, requests: pl.DataFrame) -> Scenario:
    placement: Mapping[str, int] = dict(requests.select("request_id", "replica").rows())
    return Scenario(config, (lambda request, _: placement.get(request.id, 0)) if config.replicas > 1 else None)
