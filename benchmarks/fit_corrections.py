"""Fits the estimator's corrections to the public table of deployments, and writes them into the package."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args
from zlib import crc32

import msgspec
import numpy as np

from benchmarks.correction_model import Sample, fit, held_out, load_fold, samples_of
from benchmarks.deployments import pooled_errors, read_table
from dagreplay.hardware import corrections
from dagreplay.hardware.corrections import EVIDENCE, Corrections, Evidence, Kind
from sim.config import Basis

_CREDIT = (
    "Fitted to the table of measured deployments in NVIDIA's ai-dynamo/aiconfigurator (Apache-2.0). "
    "Most of its rows were measured by SemiAnalysis's InferenceX (Apache-2.0)."
)
_FOLDS = 8


def _trials(samples: Sequence[Sample]) -> Iterator[tuple[Evidence, Iterator[tuple[Sample, Corrections]]]]:
    """For each degree of evidence, a way to leave out everything that is closer."""

    def fold(sample: Sample, evidence: Evidence) -> int:
        return crc32(sample.subject.name_at(evidence).encode()) % _FOLDS

    yield "layout", held_out(samples, load_fold)
    yield "family", held_out(samples, lambda sample: fold(sample, "layout"))
    yield "port", held_out(samples, lambda sample: fold(sample, "family"))
    yield "generation", held_out(samples, lambda sample: sample.subject.model)
    yield "none", held_out(samples, lambda sample: sample.subject.generation)


def expected_errors(samples: Sequence[Sample]) -> dict[Kind, dict[Evidence, Basis]]:
    errors = defaultdict(list)
    for evidence, trial in _trials(samples):
        for sample, fitted in trial:
            if fitted.evidence(sample.subject) == evidence:
                errors[sample.subject.kind, evidence].append((*np.abs(sample.errors(fitted)), sample.row.by_inferencex))
    table: dict[Kind, dict[Evidence, Basis]] = defaultdict(dict)
    for kind in get_args(Kind):
        worst = np.zeros(3)
        for evidence in EVIDENCE:
            if found := errors[kind, evidence]:
                # Less evidence can look better only by chance, so it keeps the larger error.
                tpot, ttft, by_inferencex = np.transpose(found)
                worst = np.maximum(worst, [*np.percentile(tpot, [50, 90]), np.median(ttft[by_inferencex > 0])])
            table[kind][evidence] = _basis(worst)
    return dict(table)


def _basis(errors: Iterable[float]) -> Basis:
    median, p90, of_ttft = (round(float(error), 3) for error in errors)
    return Basis(tpot_error=median, tpot_error_p90=p90, ttft_error=of_ttft)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    table = read_table(parser.parse_args().table)
    samples = samples_of(table)
    fitted = msgspec.structs.replace(fit(samples), credit=_CREDIT, errors=expected_errors(samples))
    tpot, ttft = np.abs(list(pooled_errors(table, fitted))).T
    fitted = msgspec.structs.replace(fitted, pooled_errors=_basis([*np.percentile(tpot, [50, 90]), np.median(ttft)]))
    # A line for each effect keeps the file short and its changes readable.
    text = msgspec.json.encode(fitted).replace(b'],"', b'],\n"').replace(b'},"', b'},\n"')
    Path(corrections.__file__).with_suffix(".json").write_bytes(text + b"\n")


if __name__ == "__main__":
    main()
