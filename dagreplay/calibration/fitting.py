"""Fits a server's coefficients to measured runs, by simulating them.

Each round simulates the runs, solves for the coefficients that would close the gap, and moves towards them.
Then every change that no such move could find is tried: a switch, a prefill floor, no front end. The best one is
kept, if it gains more than luck could, and the others are tried again on top of it.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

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
from dagreplay.calibration.switches import SWITCH_KEYS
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
_MOST_ROUNDS, _MOST_MISSES, _MOST_CHANGES = 7, 2, 5
_SMALL_PREFILL = np.array([[256.0, 255, 1, 0, 0]])
_WORTH_A_ROUND = 0.9
"""A round is simulated if the solver expects it to lower the cost to this share."""
_UNFORESEEN = 0.1
"""From far away, the solver's forecast of a misfit can be too high by this share of the present one."""
_CLEAR_GAIN = 0.15
"""The least share of the cost that each departure from the base must save."""
_CLEARLY_WORSE = 2
_NUDGES = (0.999, 1.001)
_EXACT_ERROR = 0.0015
"""With the averages this close, no change is worth looking for."""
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
class Candidate:
    config: Batching
    vector: Floats
    solver: Solver


@attrs.frozen
class Fit(Candidate):
    found: Averages

    @property
    def cost(self) -> float:
        return self.solver.cost(self.found, self.vector)

    @property
    def is_exact(self) -> bool:
        return self.found.misfit < float(np.sum((_EXACT_ERROR * self.found.weights) ** 2))

    @cached_property
    def aim(self) -> Floats:
        return self.solver.improved(self.found, self.vector)

    @property
    def at_aim(self) -> Averages:
        """The solver's forecast, with no simulation."""
        return self.found.moved(self.aim - self.vector)


Change = Callable[[Fit], Candidate | None]
"""Something that no small move of the coefficients could find. It gives None if the fit has it already."""


def fit_server(base: Batching, switches: Iterable[Mapping[str, object]], evaluate: Evaluate, speed: Speed) -> Fit:
    """`switches` are changes to the base to try."""
    solver = _solver_for(base, speed.step_ms, speed.token_ms)
    search = _Search(base, evaluate)
    best = search.refined(search.tried(Candidate(base, solver.expected, solver)))
    changes: list[Change] = [*(partial(_with_switch, switch) for switch in switches), _with_floor, _without_frontend]
    if not best.is_exact and (cpu_solver := _as_on_a_cpu(solver, speed)):
        # This comes first, or a switch would make up for the wrong sizes. Only the runs judge it, not the preferences.
        on_a_cpu = search.refined(attrs.evolve(best, solver=cpu_solver))
        if on_a_cpu.found.misfit < (1 - _CLEAR_GAIN) * best.found.misfit:
            # Short prompts move every other coefficient, so they get all the rounds that they need.
            short = search.refined(search.refined(search.tried(_with_short_prompts(on_a_cpu))))
            best = min(search.refined(on_a_cpu), short, key=lambda fit: fit.found.misfit)
    best = search.settled(best)
    for _ in range(_MOST_CHANGES):
        if best.is_exact:
            break
        winner, changes = search.best_change(best, changes)
        if winner is best:
            break
        best = search.settled(winner)
    return best


@attrs.frozen
class _Search:
    base: Batching
    evaluate: Evaluate

    def tried(self, candidate: Candidate) -> Fit:
        config = with_vector(candidate.config, candidate.vector)
        return Fit(config, candidate.vector, candidate.solver, self.evaluate(config))

    def refined(self, best: Fit, to_beat: float = np.inf) -> Fit:
        """Moves towards the solver's aim, while that promises a gain and a misfit that could beat the one given.

        A longer step also lengthens the queue, which the solver does not foresee. So after a miss, the stride halves.
        """
        stride, misses = 1.0, 0
        for _ in range(_MOST_ROUNDS):
            promising = best.solver.cost(best.at_aim, best.aim) < _WORTH_A_ROUND * best.cost
            hopeless = best.at_aim.misfit > _CLEARLY_WORSE * to_beat + _UNFORESEEN * best.found.misfit
            if not promising or hopeless or misses == _MOST_MISSES:
                break
            tried = self.tried(Candidate(best.config, best.vector + stride * (best.aim - best.vector), best.solver))
            if tried.cost < best.cost:
                best, stride = tried, min(1, 1.5 * stride)
            else:
                stride, misses = stride / 2, misses + 1
        return best

    def settled(self, fit: Fit) -> Fit:
        """Refined again, with preferences as weak as its errors allow."""
        return self.refined(attrs.evolve(fit, solver=fit.solver.suited_to(fit.found)))

    def best_change(self, best: Fit, changes: list[Change]) -> tuple[Fit, list[Change]]:
        """The best of the fit and its changed forms, and the changes that are worth trying again after that."""
        rivals, hopeful = [best], []
        for change in changes:
            rival = self.tried(candidate) if (candidate := change(best)) else best
            # A limit that the runs never reach changes nothing, and must not win by having more rounds.
            if rival.found.misfit != best.found.misfit:
                rivals.append(rival := self.refined(rival, to_beat=min(fit.found.misfit for fit in rivals)))
            if rival.at_aim.misfit < _CLEARLY_WORSE * best.found.misfit:
                hopeful.append(change)

        def winner(price: float) -> Fit:
            return min(rivals, key=lambda fit: fit.cost + price * self._departures(fit))

        price = _CLEAR_GAIN * best.cost
        return best if winner(price) is best else winner(max(price, self._luck(best))), hopeful

    def _luck(self, fit: Fit) -> float:
        """The least change to the times makes other requests meet. This is how far that alone moves the misfit."""
        nudged = (self.tried(Candidate(fit.config, fit.vector * factor, fit.solver)) for factor in _NUDGES)
        return float(np.ptp([fit.at_aim.misfit, *(other.at_aim.misfit for other in nudged)]))

    def _departures(self, fit: Fit) -> int:
        switched = sum(getattr(fit.config, key) != getattr(self.base, key) for key in SWITCH_KEYS)
        switched += fit.config.step.short_prompt_tokens != self.base.step.short_prompt_tokens
        return switched + int(fit.vector[FLOOR] > 0) + (not fit.solver.with_frontend)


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


def _with_short_prompts(fit: Fit) -> Candidate:
    step = msgspec.structs.replace(fit.config.step, short_prompt_tokens=_SHORT_PROMPT_TOKENS)
    return Candidate(msgspec.structs.replace(fit.config, step=step), fit.vector, fit.solver)


def _with_switch(switch: Mapping[str, object], fit: Fit) -> Candidate | None:
    config = msgspec.structs.replace(fit.config, **switch)
    return None if config == fit.config else Candidate(config, fit.vector, fit.solver)


def _with_floor(fit: Fit) -> Candidate | None:
    """A floor that no step reaches has no effect to learn from. So it starts at what a small prefill takes now."""
    vector = fit.vector.copy()
    vector[FLOOR], vector[PREFILL] = step_amounts(fit.vector, _SMALL_PREFILL)[0] @ fit.vector, 0
    return None if fit.vector[FLOOR] else Candidate(fit.config, vector, fit.solver)


def _without_frontend(fit: Fit) -> Candidate | None:
    """With no front end at all, a request catches a step that even the least delay would miss."""
    vector = fit.vector.copy()
    vector[FRONTEND] = 0
    solver = attrs.evolve(fit.solver, with_frontend=False)
    return Candidate(fit.config, vector, solver) if fit.vector[FRONTEND].any() else None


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
