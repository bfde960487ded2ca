"""Factors that bring the library's kernel times to those of real deployments.

The library times kernels, and a server also schedules, samples and communicates. So each part of a step's cost
is multiplied by a factor, whose logarithm is a sum of effects: of the engine, the GPU, the model and the precision,
of their combinations, and of the layout. An effect that was never measured is 0.
`python -m benchmarks.fit_corrections` fits them.
"""

from functools import cache
from importlib.resources import files
from math import log2
from typing import Literal, get_args

import attrs
import msgspec
import numpy as np

from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.sampling import CURVE_TOKENS, PLAIN_COSTS, Floats
from sim.config import Basis, EngineName, KvPrecision, Precision

Evidence = Literal["layout", "family", "port", "generation", "none"]
"""The closest thing that was measured."""
EVIDENCE: tuple[Evidence, ...] = get_args(Evidence)
Kind = Literal["dense", "experts", "wide"]
"""Each has errors of its own. A wide layout has data-parallel attention, or more GPUs than any that was measured."""
PARTS = (
    "base",
    "small batches",
    "large batches",
    "prompt tokens",
    "attention",
    "context",
    "step overhead",
    "prefill overhead",
    "request overhead",
)
# These kernels already run near the GPU's limits. Without a floor, the fit explains runs that had cache hits or
# speculation, which the table does not label, by speeds that no GPU has.
_LEAST_FACTORS = {"prompt tokens": 0.5, "attention": 0.9, "context": 0.75}
_LEAST_DENSE_FACTORS = _LEAST_FACTORS | {"base": 0.7, "prompt tokens": 0.85, "context": 0.9}
_SMALL_BATCH, _LARGE_BATCH = 32, 512
# The sizes from which the fit starts, for what the library has no time for.
_STEP_OVERHEAD_MS, _PREFILL_OVERHEAD_MS, _REQUEST_OVERHEAD_MS = 0.5, 10, 0.005
_SOURCES: dict[Evidence, str] = {
    "layout": "this layout",
    "family": "other layouts of this model, GPU, engine and precision",
    "port": "this model and engine on another GPU or in another precision",
    "generation": "other models or engines",
    "none": "other generations of GPU",
}
_GENERATIONS = dict.fromkeys(("h100", "h200"), "hopper") | dict.fromkeys(
    ("b200", "b300", "gb200", "gb300"), "blackwell"
)
_MOST_MEASURED_GPUS = 8


@attrs.frozen
class Subject:
    """What a correction is for."""

    model: str
    has_experts: bool
    gpu: str
    engine: EngineName
    precision: Precision
    kv_precision: KvPrecision
    layout: Layout

    @property
    def family(self) -> str:
        return family_name(self.model, self.gpu, self.engine, self.precision)

    @property
    def generation(self) -> str:
        return _GENERATIONS.get(self.gpu, self.gpu)

    @property
    def kind(self) -> Kind:
        if self.layout.dp > 1 or self.layout.gpus > _MOST_MEASURED_GPUS:
            return "wide"
        return "experts" if self.has_experts else "dense"

    @property
    def least_factors(self) -> list[float]:
        return [(_LEAST_FACTORS if self.has_experts else _LEAST_DENSE_FACTORS).get(part, 0) for part in PARTS]

    def name_at(self, evidence: Evidence) -> str:
        """The effect that exists only if there is such evidence."""
        return {
            "layout": f"layout: {self.family}, {self.kv_precision} KV, {self.layout}",
            "family": f"family: {self.family}",
            "port": f"port: {self.model}, {self.engine}",
            "generation": f"generation: {self.engine}, {self.generation}",
            "none": "all",
        }[evidence]

    def effects(self) -> dict[str, float]:
        """By name, how much of each applies. A name starts with its kind."""
        sparsity, port = "experts" if self.has_experts else "dense", f"{self.model}, {self.engine}"
        whole = [
            *map(self.name_at, EVIDENCE),
            f"engine: {self.engine}",
            f"gpu: {self.gpu}",
            f"model: {self.model}",
            f"sparsity: {sparsity}",
            f"precision: {self.precision}, {sparsity}",
            f"stack: {self.engine}, {self.gpu}",
            f"build: {port}, {self.generation}",
            f"kernels: {port}, {self.generation}, {self.precision}",
            *[f"ep: {self.engine}"] * (self.layout.ep > 1),
            *["dp", f"dp: {self.engine}"] * (self.layout.dp > 1),
        ]
        trends = (
            "scale",
            f"stack scale: {self.engine}, {self.gpu}",
            f"port scale: {port}",
            f"family scale: {self.family}",
        )
        # A trend in the number of GPUs stops where the measurements do.
        doublings = log2(min(self.layout.gpus, _MOST_MEASURED_GPUS) / 4)
        return dict.fromkeys(whole, 1.0) | dict.fromkeys(trends, doublings)


def family_name(model: str, gpu: str, engine: EngineName, precision: Precision) -> str:
    return f"{model}, {gpu}, {engine}, {precision}"


def split_into_parts(costs: Floats) -> Floats:
    """A vector of costs for each of `PARTS`."""
    parts = np.zeros((len(PARTS), len(costs)))
    by_piece = np.searchsorted([_SMALL_BATCH, _LARGE_BATCH], CURVE_TOKENS[1:]) + PARTS.index("small batches")
    owners = ("base", "prefill overhead", "large batches", "attention", "context")
    parts[[*map(PARTS.index, owners), *by_piece], range(len(costs))] = costs
    for part, cost, overhead_ms in (
        ("step overhead", "base_ms", _STEP_OVERHEAD_MS),
        ("prefill overhead", "prefill_ms", _PREFILL_OVERHEAD_MS),
        ("request overhead", "sequence_ms", _REQUEST_OVERHEAD_MS),
    ):
        parts[PARTS.index(part), PLAIN_COSTS.index(cost)] += overhead_ms
    return parts


class Corrections(msgspec.Struct, frozen=True, kw_only=True):
    credit: str = ""
    errors: dict[Kind, dict[Evidence, Basis]] = {}
    """On measurements that were left out of the fit, when the closest that remained was this."""
    pooled_errors: Basis = Basis()
    """On deployments with separate prefill and decode pools."""
    kv_precisions: dict[str, KvPrecision] = {}
    """What each measured family used."""
    effects: dict[str, list[float]] = {}
    """For each of `PARTS`, a term of the logarithm of its factor."""

    def factors(self, subject: Subject) -> Floats:
        """One for each of `PARTS`."""
        logarithms = np.zeros(len(PARTS))
        for name, amount in subject.effects().items():
            logarithms += amount * np.array(self.effects.get(name, 0))
        return np.maximum(np.exp(logarithms), subject.least_factors)

    def corrected(self, subject: Subject, costs: Floats) -> Floats:
        """With nothing fitted, these are the library's own costs."""
        return self.factors(subject) @ split_into_parts(costs) if self.effects else costs

    def evidence(self, subject: Subject) -> Evidence:
        if subject.name_at("generation") not in self.effects:
            return "none"
        return next(evidence for evidence in EVIDENCE if subject.name_at(evidence) in self.effects)

    def basis(self, subject: Subject, *, kernels_measured: bool) -> Basis:
        evidence = self.evidence(subject)
        kernels = "kernel timings" if kernels_measured else "partly extrapolated kernel timings"
        source = f"estimated from {kernels}, corrected by public measurements of {_SOURCES[evidence]}"
        return msgspec.structs.replace(self.errors.get(subject.kind, {}).get(evidence, Basis()), source=source)


@cache
def shipped_corrections() -> Corrections:
    return msgspec.json.decode(files(__package__).joinpath("corrections.json").read_bytes(), type=Corrections)
