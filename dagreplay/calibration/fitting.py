"""Fits a server's coefficients to measured runs, by simulating them.

Each round simulates the runs, solves for the coefficients that would close the gap, and moves towards them.
Then each open switch is tried in turn, and kept if the runs fit clearly better with it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import msgspec
import numpy as np

from dagreplay.calibration.averages import Averages
from dagreplay.calibration.coefficients import (
    ATTENTION,
    CONTEXT,
    CURVE_TOKENS,
    FLOOR,
    FRONTEND,
    PREFILL,
    SEQUENCE,
    SLOPES,
    step_amounts,
    vector_of,
    with_vector,
)
from dagreplay.calibration.solver import Solver
from dagreplay.runs.request_metrics import Floats
from sim.config import Batching, Step

Evaluate = Callable[[Batching], Averages]
"""Simulates all of the runs on one server."""

_USUAL = Batching(
    frontend_ms=5,
    frontend_token_ms=0.003,
    step=Step(base_ms=10, token_ms=0.03, attention_ms=1.5e-6, context_ms=2.5e-5),
)
_ALSO_TYPICAL = Step(prefill_ms=10, decode_ms=3, sequence_ms=0.05, prefill_floor_ms=50)
_FIRST_ROUNDS, _ROUNDS_FOR_A_SWITCH, _LAST_ROUNDS = 7, 3, 6
_SMALL_PREFILL = np.array([[256.0, 255, 1, 0, 0]])
_CLEARLY_BETTER = 0.85
_FAR_DEARER = 10
_SHORT_PROMPT_TOKENS = 64  # Below this, llama.cpp has no tiled attention on a CPU.


@attrs.frozen
class Speed:
    """The sizes of the measured runs, which say what a coefficient can be expected to be."""

    step_ms: float
    token_ms: float
    context_tokens: float
    """Of all the requests on a replica together, in the busiest run."""


@attrs.frozen
class Fit:
    config: Batching
    vector: Floats
    found: Averages
    solver: Solver

    @property
    def misfit(self) -> float:
        return self.solver.misfit(self.found, self.vector)


def rounds_needed(switches: Sequence[object]) -> int:
    return 2 + 2 * _FIRST_ROUNDS + (1 + _ROUNDS_FOR_A_SWITCH) * (len(switches) + 1) + _LAST_ROUNDS


def fit_server(base: Batching, switches: Iterable[Mapping[str, object]], evaluate: Evaluate, speed: Speed) -> Fit:
    """`switches` are changes to the base to try."""
    solver = _solver_for(base, speed.step_ms, speed.token_ms)
    best = _refined(_tried(base, solver.expected, solver, evaluate), _FIRST_ROUNDS, evaluate)
    if cpu_solver := _as_on_a_cpu(solver, speed):
        best = _better(best, _refined(attrs.evolve(best, solver=cpu_solver), _FIRST_ROUNDS, evaluate))
        step = msgspec.structs.replace(best.config.step, short_prompt_tokens=_SHORT_PROMPT_TOKENS)
        rival = _tried(msgspec.structs.replace(best.config, step=step), best.vector, cpu_solver, evaluate)
        best = _better(best, _refined(rival, _FIRST_ROUNDS, evaluate))
    for switch in switches:
        rival = _tried(msgspec.structs.replace(best.config, **switch), best.vector, best.solver, evaluate)
        best = _better(best, _refined(rival, _ROUNDS_FOR_A_SWITCH, evaluate))
    best = _better(best, _refined(_with_floor(best, evaluate), _FIRST_ROUNDS, evaluate))
    # With no front end at all, a request catches a step that even the least delay would miss.
    at_once = best.vector.copy()
    at_once[FRONTEND] = 0
    rival = _tried(best.config, at_once, attrs.evolve(best.solver, with_frontend=False), evaluate)
    best = _better(best, _refined(rival, _ROUNDS_FOR_A_SWITCH, evaluate))
    return _refined(best, _LAST_ROUNDS, evaluate)


def _as_on_a_cpu(solver: Solver, speed: Speed) -> Solver | None:
    """There, one more request or a little context can cost as much as the rest of a step.

    None if the runs have so much context that the usual sizes already allow for that.
    """
    typical = solver.typical.copy()
    if speed.step_ms / speed.context_tokens < _FAR_DEARER * typical[CONTEXT]:
        return None
    typical[[ATTENTION, CONTEXT]] = _FAR_DEARER * np.divide([speed.token_ms, speed.step_ms], speed.context_tokens)
    typical[SEQUENCE] = speed.step_ms
    return attrs.evolve(solver, typical=typical)


def _with_floor(fit: Fit, evaluate: Evaluate) -> Fit:
    """A floor that no step reaches has no effect to learn from. So it starts at what a small prefill takes now."""
    vector = fit.vector.copy()
    vector[FLOOR], vector[PREFILL] = step_amounts(fit.vector, _SMALL_PREFILL)[0] @ fit.vector, 0
    return _tried(fit.config, vector, fit.solver, evaluate)


def _solver_for(base: Batching, step_ms: float, token_ms: float) -> Solver:
    usual = vector_of(_USUAL)
    shape = vector_of(base) if base.step != Step() else usual
    scale = np.full_like(usual, step_ms / _USUAL.step.base_ms)
    scale[FRONTEND] = 1
    typical = (usual + vector_of(Batching(step=_ALSO_TYPICAL))) * scale
    # A few tokens can cost a good part of a step, as when each brings in more experts. Many cannot.
    typical[SLOPES] = np.maximum(token_ms, 0.25 * step_ms / CURVE_TOKENS[1:])
    expected = shape * step_ms / (shape[:3].sum() + shape[SLOPES][0])
    expected[FRONTEND] = np.minimum(shape[FRONTEND], expected[FRONTEND])
    return Solver(expected, typical)


def _tried(config: Batching, vector: Floats, solver: Solver, evaluate: Evaluate) -> Fit:
    config = with_vector(config, vector)
    return Fit(config, vector, evaluate(config), solver)


def _refined(best: Fit, rounds: int, evaluate: Evaluate) -> Fit:
    """A longer step also lengthens the queue, which the solver does not foresee. So after a miss, the stride halves."""
    stride = 1.0
    for _ in range(rounds):
        aim = best.solver.improved(best.found, best.vector)
        tried = _tried(best.config, best.vector + stride * (aim - best.vector), best.solver, evaluate)
        best, stride = (tried, min(1, 1.5 * stride)) if tried.misfit < best.misfit else (best, stride / 2)
    return best


def _better(best: Fit, rival: Fit) -> Fit:
    return rival if rival.misfit < _CLEARLY_BETTER * best.misfit else best
