"""Finds the coefficients that would make simulated averages equal the measured ones, if the batches stayed the same."""

import attrs
import numpy as np
from scipy.optimize import nnls

from dagreplay.calibration.averages import OUTLIER_ERROR, Averages
from dagreplay.calibration.coefficients import FLOOR, FRONTEND, NAMES, SLOPES
from dagreplay.runs.request_metrics import Floats

_REWEIGHTINGS = 10
_LEAST_NOISE = 0.005
_UNDETERMINED_ERROR = 0.5
_PULL = 0.01
"""Being off a typical size from the expected value counts like an error of this much in one average."""
_STRAIGHTNESS = 0.03
_REAL_NOISE, _LEAST_FIRMNESS = 0.004, 0.2


@attrs.frozen
class Solver:
    expected: Floats
    """What a coefficient is, as far as the runs do not determine it."""
    typical: Floats
    """Each coefficient's typical size for a server of this speed, so that changes to them compare."""
    with_frontend: bool = True
    firmness: float = 1
    """The share of their full weight that the preferences have."""

    def suited_to(self, found: Averages) -> "Solver":
        """The closer the runs can be matched, the more they settle, and the less is left to preferences."""
        return attrs.evolve(self, firmness=float(np.clip(found.noise / _REAL_NOISE, _LEAST_FIRMNESS, 1)))

    def cost(self, found: Averages, vector: Floats) -> float:
        """What `improved` lowers: the misfit, and the distance from the preferences."""
        system, targets = self._preferences()
        return found.misfit + float(np.sum((system @ (vector / self.typical) - targets) ** 2))

    def improved(self, found: Averages, vector: Floats) -> Floats:
        """Least squares with no coefficient negative, reweighted until outliers count only in proportion."""
        wanted_ms = found.amounts @ vector + found.measured_ms - found.simulated_ms
        preferences, preferred = self._preferences()
        aim = vector
        for _ in range(_REWEIGHTINGS):
            weights = _weights(found, found.amounts @ aim - wanted_ms)
            system = np.vstack([found.amounts * self.typical * weights[:, None], preferences])
            if not self.with_frontend:
                system[:, FRONTEND] = 0
            aim = nnls(system, np.concatenate([wanted_ms * weights, preferred]))[0] * self.typical
        return aim

    def undetermined(self, found: Averages, vector: Floats) -> list[str]:
        """Those whose standard error is over half of both their value and their typical size."""
        noise = max(_LEAST_NOISE, found.noise)
        system = found.amounts * self.typical * _weights(found, found.simulated_ms - found.measured_ms)[:, None]
        # One cost for all tokens: whether the curve bends somewhere is a finer question than this.
        system = np.column_stack([system[:, : SLOPES.start], system[:, SLOPES].sum(axis=1), system[:, FRONTEND]])
        relative = vector / self.typical
        sizes = np.concatenate([relative[: SLOPES.start], [np.median(relative[SLOPES])], relative[FRONTEND]])
        errors = noise * np.sqrt(np.diag(np.linalg.inv(system.T @ system + 1e-6 * np.eye(len(sizes)))))
        vague = errors > _UNDETERMINED_ERROR * np.maximum(1, sizes)
        vague[FLOOR] &= vector[FLOOR] > 0  # Having no floor is a finding, not a gap.
        return [name for name, is_vague in zip(dict.fromkeys(NAMES), vague, strict=True) if is_vague]

    def _preferences(self) -> tuple[Floats, Floats]:
        """Weak equations that settle what the runs leave open: stay near what is expected, and bend little."""
        pull = _PULL * np.eye(len(NAMES))
        pull[SLOPES] *= 0.1
        bends = _STRAIGHTNESS * np.diff(np.diag(self.typical)[SLOPES], axis=0) / self.typical[SLOPES][:-1, None]
        system = self.firmness * np.vstack([pull, bends])
        return system, system @ (self.expected / self.typical)


def _weights(found: Averages, misses_ms: Floats) -> Floats:
    """They turn a miss in milliseconds into a relative one."""
    size_ms = np.sqrt(found.measured_ms * found.simulated_ms)
    outlier_weights = np.sqrt(OUTLIER_ERROR / np.maximum(np.abs(misses_ms) / size_ms, OUTLIER_ERROR))
    return np.asarray(found.weights * outlier_weights / size_ms)
