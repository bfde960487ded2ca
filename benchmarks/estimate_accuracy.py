"""How well `estimate` predicts public measurements that its corrections were not fitted to."""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

import dagreplay
from benchmarks import deployments
from benchmarks.correction_model import Sample, held_out, load_fold, samples_of
from benchmarks.measure import heading, row
from dagreplay.hardware.corrections import PARTS, Corrections
from dagreplay.hardware.estimator import estimate_server
from dagreplay.hardware.sampling import Floats

_COLUMNS = ("Rows", "TPOT, median", "TPOT, 90th percentile", "TTFT, median")
_KERNELS_ALONE = Corrections(effects={"all": [-np.inf if "overhead" in part else 0 for part in PARTS]})
_NO_KERNELS = "RTX 4090"


def _errors(sample: Sample, corrections: Corrections) -> Floats:
    server = estimate_server(sample.row.hardware, sample.subject.layout, corrections=corrections)
    return np.asarray(np.divide(deployments.predicted_ms(server, sample.load), sample.row.times_ms) - 1)


def _summary(label: str, errors: Iterable[Floats]) -> None:
    tpot, ttft = np.abs(list(errors)).T
    row(label, f"{len(tpot):,}", *(f"{error:.1%}" for error in (*np.percentile(tpot, [50, 90]), np.median(ttft))))


def single_pools(samples: Sequence[Sample]) -> None:
    """NVIDIA's rows are fitted to, and not judged.

    For unseen layouts, each row is simulated on the file that `estimate` gives. The other lines rescale one simulation.
    """
    judged = [sample for sample in samples if sample.row.by_inferencex]
    layouts = {sample.subject for sample in judged}

    def trial(fold_of: Callable[[Sample], Hashable]) -> list[tuple[Sample, Corrections]]:
        return [(sample, fitted) for sample, fitted in held_out(samples, fold_of) if sample.row.by_inferencex]

    heading("InferenceX, one pool", *_COLUMNS)
    _summary("The library alone", (sample.errors(_KERNELS_ALONE) for sample in judged))
    known = (sample.errors(fitted) for sample, fitted in trial(load_fold))
    _summary("The layout known, the number of clients left out", known)
    left_out = trial(lambda sample: sample.subject if sample.subject in layouts else None)
    unseen = [(sample, _errors(sample, fitted)) for sample, fitted in left_out]
    _summary(f"Each of {len(layouts)} layouts left out in turn", (errors for _, errors in unseen))
    by_kind = defaultdict(list)
    for sample, errors in unseen:
        by_kind[sample.subject.kind].append(errors)
    for kind, found in sorted(by_kind.items()):
        _summary(f"Of those, {kind}", found)


def separate_pools(table: Sequence[deployments.Measurement]) -> None:
    heading("Separate pools, never fitted to", *_COLUMNS)
    _summary("With the shipped corrections", deployments.pooled_errors(table))
    described = sum(bool(one.prefill and one.pool and one.load) for one in table)
    print(f"\nOf {sum(one.is_pooled for one in table):,} such rows, {described:,} say their workers and clients.")


def other_runs(folder: Path) -> None:
    """Each run keeps its own limits on a step. Its KV cache is the estimated one."""
    heading("Per-request runs", "Runs", "Stated TPOT error", "Mean ITL", "Median TTFT", "Mean latency")
    for file in sorted(folder.glob("*/server.json")):
        facts = json.loads(file.read_text())
        if facts["gpu"] == _NO_KERNELS:
            continue
        options = {key: facts.get(key) for key in ("model", "gpu", "tp", "ep", "replicas")}
        found, errors = dagreplay.estimate(**options, precision=facts["weights"], kv_precision=facts["kv_dtype"]), []
        for name, own in facts["runs"].items():
            if "cpu_offload" not in (run := facts | own):
                limits = {"max_sequences": run["max_num_seqs"], "max_batched_tokens": run["max_num_batched_tokens"]}
                errors.append(_run_errors(file.with_name(f"{name}.csv.gz"), found, limits))
        spans = (
            " to ".join(dict.fromkeys(f"{e:+.0%}" for e in (min(of), max(of)))) for of in zip(*errors, strict=True)
        )
        row(file.parent.name, len(errors), f"{found.config.basis.tpot_error:.0%}", *spans)


def _run_errors(table: Path, found: dagreplay.Estimate, limits: dict[str, int]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        real = dagreplay.import_run(table, Path(folder, "real"))
        ours = dagreplay.simulate(real, Path(folder, "ours"), server=found.server, settings=limits)
        return [mine / theirs - 1 for mine, theirs in zip(_figures(ours), _figures(real), strict=True)]


def _figures(run: dagreplay.Run) -> list[float]:
    itl, ttft, latency = run.metrics["itl_ms"], run.metrics["ttft_ms"], run.metrics["latency_ms"]
    assert itl and ttft and latency
    return [itl["mean"], ttft["p50"], latency["mean"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the table of deployments, as gzipped CSV")
    parser.add_argument("--runs", type=Path, help="the folder of per-request runs that gpu_accuracy reads")
    arguments = parser.parse_args()
    table = deployments.read_table(arguments.table)
    single_pools(samples_of(table))
    separate_pools(table)
    if arguments.runs:
        other_runs(arguments.runs)


if __name__ == "__main__":
    main()
