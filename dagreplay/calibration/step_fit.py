"""Solves the step equations, and says how well the data determine each coefficient."""

import attrs
import msgspec
import numpy as np
from scipy.optimize import nnls

from dagreplay.calibration.step_regression import COEFFICIENTS, Equations, Vector
from sim.config import Step
from sim.presets import DEFAULT_PRESET, PRESETS

_REWEIGHTINGS = 5
_OUTLIER_ERROR = 0.2
_LEAST_NOISE = 0.01
_PULL_TO_BASE = 0.003
"""Far too weak to move a coefficient that the data determine."""
_UNDETERMINED_ERROR = 0.5


def as_vector(step: Step) -> Vector:
    return np.array(msgspec.structs.astuple(step), float)


def as_step(vector: Vector) -> Step:
    return Step(**{name: float(f"{value:.6g}") for name, value in zip(COEFFICIENTS, vector, strict=True)})


@attrs.frozen
class Solver:
    """Works in units of each coefficient's typical size for a server of this speed, so that they compare."""

    measured: Equations
    base: Vector
    scale: Vector

    @classmethod
    def of(cls, measured: Equations, base: Step) -> "Solver":
        usual = PRESETS[DEFAULT_PRESET].config.step
        speed = float(np.median(measured.observed_ms / (measured.work @ as_vector(usual))))
        typical = as_vector(msgspec.structs.replace(usual, prefill_ms=usual.base_ms, decode_ms=usual.base_ms))
        return cls(measured, as_vector(base), typical * speed)

    def first_estimate(self) -> Vector:
        observed_ms = self.measured.observed_ms
        fitted = self._solve(observed_ms, 1 / observed_ms)
        for _ in range(_REWEIGHTINGS):
            fitted = self._solve(observed_ms, _weights(self.measured.work @ fitted, observed_ms))
        return fitted

    def corrected(self, estimate: Vector, simulated: Equations) -> Vector:
        """Takes off what the regression gets wrong on a run simulated with `estimate`.

        Both sides are weighted alike, so an estimate that reproduces the run stays as it is.
        """
        predicted_ms = simulated.work @ estimate
        weights = _weights(predicted_ms, simulated.observed_ms)
        system = np.vstack([simulated.work * self.scale * weights[:, None], _PULL_TO_BASE * np.eye(len(estimate))])
        errors = np.concatenate([(simulated.observed_ms - predicted_ms) * weights, np.zeros(len(estimate))])
        bias = np.linalg.lstsq(system, errors)[0] * self.scale
        work, observed_ms = self.measured.work, self.measured.observed_ms
        return self._solve(observed_ms - work @ bias, _weights(work @ estimate, observed_ms))

    def _solve(self, target_ms: Vector, weights: Vector) -> Vector:
        """Least squares, with no coefficient negative."""
        pull = _PULL_TO_BASE * np.diag(self.scale / np.maximum(self.scale, self.base))
        system = np.vstack([self.measured.work * self.scale * weights[:, None], pull])
        targets = np.concatenate([target_ms * weights, pull @ (self.base / self.scale)])
        return np.asarray(nnls(system, targets)[0] * self.scale)

    def undetermined(self, fitted: Vector) -> list[str]:
        predicted = self.measured.work @ fitted
        weights = _weights(predicted, self.measured.observed_ms)
        noise = max(_LEAST_NOISE, float(np.std((self.measured.observed_ms - predicted) * weights)))
        system = self.measured.work * self.scale * weights[:, None]
        variance = np.diag(np.linalg.inv(system.T @ system + _PULL_TO_BASE**2 * np.eye(len(fitted))))
        vague = noise * np.sqrt(variance) > _UNDETERMINED_ERROR * np.maximum(1, fitted / self.scale)
        return [name for name, is_vague in zip(COEFFICIENTS, vague, strict=True) if is_vague]


def _weights(predicted_ms: Vector, observed_ms: Vector) -> Vector:
    """Errors count relative to the prediction, and outliers for less (Huber's loss)."""
    size_ms = np.maximum(predicted_ms, 0.1 * np.abs(observed_ms) + 1e-9)
    error = np.abs(observed_ms - predicted_ms) / size_ms
    return np.asarray(np.sqrt(_OUTLIER_ERROR / np.maximum(error, _OUTLIER_ERROR)) / size_ms)
