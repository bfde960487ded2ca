"""The regression, on invented measurements whose true factors are known."""

import numpy as np
import pytest

from benchmarks.correction_model import Sample, fit, held_out
from benchmarks.deployments import ClosedLoop, Measurement, Pool
from dagreplay.hardware.corrections import PARTS, Subject
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.options import Hardware


def samples(model, tp, slowdown):
    chance = np.random.default_rng(tp)
    subject = Subject(model, False, "h200", "vllm", "fp8", "fp8", Layout(tp))
    for clients in range(1, 25):
        exposures_ms = np.column_stack([chance.uniform(0, 3, (2, len(PARTS))), [0, 0]])
        load, times_ms = ClosedLoop(1024, 1024, clients, varies=True), tuple(slowdown * exposures_ms.sum(axis=1))
        row = Measurement(Hardware(model=model, gpu="h200"), Pool(subject.layout, 1), None, False, load, times_ms, True)
        yield Sample(subject, row, load, exposures_ms)


def test_an_unseen_layout_takes_its_models_factor_and_ignores_a_neighbour_that_ran_differently():
    usual = [one for tp in (1, 2, 8) for one in (*samples("a", tp, 2), *samples("b", tp, 1.1))]
    corrections = fit([*usual, *samples("a", 3, 1)])
    for unseen in (next(samples("a", 4, 2)), next(samples("b", 4, 1.1))):
        assert corrections.evidence(unseen.subject) == "family"
        assert unseen.errors(corrections) == pytest.approx([0, 0], abs=0.06)


def test_a_held_out_layout_has_no_part_in_the_fit_that_predicts_it():
    table = [*samples("a", 1, 1), *samples("a", 2, 1), *samples("a", 4, 2)]
    trial = list(held_out(table, lambda sample: 4 if sample.subject.layout.tp == 4 else None))
    assert len(trial) == 24
    assert [sample.errors(fitted)[0] for sample, fitted in trial] == pytest.approx([-0.5] * 24, abs=0.02)
