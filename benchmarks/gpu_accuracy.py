"""How well a calibrated file predicts public per-request runs of vLLM on real GPUs.

The folder has one subfolder for each deployment, with server.json and a request table for each run.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest.mock import patch

import attrs
import numpy as np

import dagreplay
from benchmarks.measure import heading, row
from sim.batching.scheduler import Scheduler

_LLAMA_70B_FP8_KV_BYTES = 163_840
_NOTICE = "Outside the range"


@attrs.frozen
class Measured:
    deployment: str
    name: str
    run: dagreplay.Run
    facts: dict[str, Any]

    @property
    def clients(self) -> int:
        """The runs of a load series are named c16, c32 and so on."""
        return int(found[1]) if (found := re.match(r"c(\d+)", self.name)) else 0

    @property
    def limits(self) -> dict[str, int]:
        facts = self.facts
        limits = {
            "replicas": facts["replicas"],
            "block_tokens": facts["block_size"],
            "kv_blocks": facts["kv_blocks"] or 10**6,
            "max_sequences": facts["max_num_seqs"],
            "max_batched_tokens": facts["max_num_batched_tokens"],
        }
        if offload := facts.get("cpu_offload"):
            host_blocks = float(offload.split()[-1]) * 2**30 / (_LLAMA_70B_FP8_KV_BYTES * facts["block_size"])
            limits |= {"host_blocks": int(host_blocks), "kv_bytes_per_token": _LLAMA_70B_FP8_KV_BYTES // facts["tp"]}
        return limits


@attrs.frozen
class Prediction:
    measured: Measured
    errors: list[float]
    """In mean latency, mean ITL and median TTFT."""
    has_notice: bool


def _deployments(folder: Path) -> Iterator[list[Measured]]:
    for file in sorted(folder.glob("*/server.json")):
        facts, place = json.loads(file.read_text()), file.parent
        yield [
            Measured(
                place.name, name, dagreplay.import_run(place / f"{name}.csv.gz", f"{place.name}-{name}"), facts | own
            )
            for name, own in facts["runs"].items()
        ]


def _fit(runs: Sequence[Measured]) -> dagreplay.Calibration:
    return dagreplay.calibrate([measured.run for measured in runs], server=runs[-1].limits)


def _simulate(fit: dagreplay.Calibration, measured: Measured) -> dagreplay.Run:
    settings = {"host_blocks": 0, **measured.limits}
    return dagreplay.simulate(measured.run, "predicted", server=fit.server, settings=settings, overwrite=True)


def _figures(run: dagreplay.Run) -> list[float]:
    latency, itl, ttft = run.metrics["latency_ms"], run.metrics["itl_ms"], run.metrics["ttft_ms"]
    assert latency and itl and ttft
    return [latency["mean"], itl["mean"], ttft["p50"]]


def _predict(fit: dagreplay.Calibration, measured: Measured) -> Prediction:
    predicted = _simulate(fit, measured)
    errors = [ours / theirs - 1 for ours, theirs in zip(_figures(predicted), _figures(measured.run), strict=True)]
    return Prediction(measured, errors, _NOTICE in repr(predicted))


def _reuse(fit: dagreplay.Calibration, measured: Measured) -> tuple[float, float]:
    """The share of prompt tokens that hit the GPU's cache, and that share as vLLM 0.15 would count it.

    vLLM counts a lookup again in each step in which the head of the queue does not fit. So this takes single steps.
    """
    admit, asked, hit = Scheduler._admit, 0, 0

    def admit_and_count(scheduler: Scheduler, now_ns: int) -> None:
        nonlocal asked, hit
        admit(scheduler, now_ns)
        running = scheduler.decoders.count + len(scheduler.emitting) + len(scheduler.finishing)
        has_room = scheduler._budget and running + len(scheduler.restoring) < scheduler._max_sequences
        if has_room and scheduler.waiting and not (head := scheduler.waiting[0]).preemptions:
            asked += head.length
            hit += scheduler.cache.lookup(head.lease.path)[1] * measured.limits["block_tokens"]

    with patch.object(Scheduler, "_admit", admit_and_count), patch.object(Scheduler, "repeats", lambda _: 0):
        records = _simulate(fit, measured).records
    hits, prompts = float(records["device_hit_tokens"].sum()), float(records["input_length"].sum())
    return hits / prompts, (hits + hit) / (prompts + asked)


def _summary(label: str, predictions: Sequence[Prediction]) -> None:
    errors = np.abs([prediction.errors for prediction in predictions])
    medians = (f"{error:.1%}" for error in np.median(errors, axis=0))
    row(label, len(errors), *medians, f"{np.mean(errors[:, 0] <= 0.1):.0%}", f"{errors[:, 0].max():.0%}")


def two_loads(deployments: Sequence[list[Measured]], *, every_pair: bool) -> None:
    heading(
        "Fitted at the least and the greatest load",
        "Run",
        "Mean latency",
        "Mean ITL",
        "Median TTFT",
        "Reuse",
        "As vLLM counts it",
        "vLLM's",
    )
    at_the_ends, at_any_pair = [], []
    for runs in deployments:
        plain = sorted(
            (run for run in runs if run.clients and "cpu_offload" not in run.facts), key=lambda run: run.clients
        )
        for pair in combinations(plain, 2):
            is_the_ends = pair == (plain[0], plain[-1])
            if not (is_the_ends or every_pair):
                continue
            fit = _fit(pair)
            predictions = [_predict(fit, run) for run in runs]
            unseen = [prediction for prediction in predictions if prediction.measured not in pair]
            at_any_pair += unseen
            at_the_ends += unseen * is_the_ends
            for prediction in predictions * is_the_ends:
                run = prediction.measured
                shares = (f"{share:.1%}" for share in (*_reuse(fit, run), run.facts["server_hit_rate"]))
                row(
                    run.deployment,
                    run.name + " (fitted)" * (run in pair),
                    *(f"{e:+.1%}" for e in prediction.errors),
                    *shares,
                )
    heading("Median error on other runs", "Runs", "Mean latency", "Mean ITL", "Median TTFT", "Within 10%", "Worst")
    _summary("Fitted at the least and the greatest load", at_the_ends)
    if every_pair:
        _summary("Fitted at any two loads", at_any_pair)


def one_load(deployments: Sequence[list[Measured]]) -> None:
    predictions = []
    for runs in deployments:
        for fitted in runs * (len(runs) > 1):
            fit = _fit([fitted])
            predictions += [_predict(fit, run) for run in runs if run is not fitted and not fit.exit_code]
    heading("Fitted at one load", "Runs", "Mean latency", "Mean ITL", "Median TTFT", "Within 10%", "Worst")
    _summary("With no notice", silent := [prediction for prediction in predictions if not prediction.has_notice])
    _summary("With the out-of-range notice", [prediction for prediction in predictions if prediction.has_notice])
    print(f"\nThe worst error with no notice, in any of the three: {np.abs([p.errors for p in silent]).max():.0%}.")


def fitting_time() -> None:
    trace = dagreplay.example_trace(500, seed=5).transform(floors="roots", max_idle_s=2)
    runs = [dagreplay.simulate(trace, f"lanes-{lanes}", lanes=lanes) for lanes in (8, 48)]
    began_s = time.perf_counter()
    dagreplay.calibrate(runs)
    print(f"\nFitting two runs of {runs[0].counts['requests']:,} requests took {time.perf_counter() - began_s:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--every-pair", action="store_true", help="also fit at each other pair of loads")
    parser.add_argument("--only", choices=("two-loads", "one-load", "time"), help="run one part")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        deployments = [] if arguments.only == "time" else list(_deployments(arguments.folder))
        if arguments.only in (None, "two-loads"):
            two_loads(deployments, every_pair=arguments.every_pair)
        if arguments.only in (None, "one-load"):
            one_load(deployments)
        if arguments.only in (None, "time"):
            fitting_time()


if __name__ == "__main__":
    main()
