"""Finds the few designs on one type of GPU that are worth confirming.

One design is sized first. Every other then needs only one window, with about as many GPUs as the best so far:
if it misses the targets there, it cannot be the cheapest. Those that pass are sized too, and lower the bar.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import attrs
from msgspec.structs import replace

from dagreplay.capacity.finding import usual_window_s
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.sweep_folder import IDLE, Trial
from dagreplay.planning.designs import Design
from dagreplay.planning.options import PlanOptions
from dagreplay.planning.trials import LOAD_DIVISOR, SIZE, Asking, Job, roughly_smallest
from sim.config import RouterName

_SLACK = 1.2
"""How much dearer than the best a design may seem, since one window is noisy."""
_AT_ONCE = 6
_PROMISING_LAYOUTS, _POOLED_LAYOUTS = 3, 2
_PREFILL_SHARES = (0.25, 0.5, 0.75)
_POOL_ROUTER: RouterName = "dynamo-kv"
"""The one that is simulated which also joins the pools of all three engines."""
_MOST_PLAYS, _FEWEST_COPIES_IN_A_PART = 256, 5
_TURNS_IN_A_WINDOW, _REQUESTS_IN_A_WINDOW = 30, 6_000
_FIRST_PLAYS_FOR_A_GPU, _FEWEST_COPIES_ALLOWED, _MOST_COPIES = 16, 8, 1024


class Scale(NamedTuple):
    """A size, under one part in `load_divisor` of the load."""

    size: int
    load_divisor: int


@attrs.define
class Screening:
    job: Job
    gpu: str
    limits: PlanOptions
    idle: dict[str, PointRow] = attrs.Factory(dict)
    """By layout."""
    scales: dict[Design, Scale] = attrs.Factory(dict)
    """For the designs that met the targets, the smallest at which they did."""
    _window_s: float = 0
    _plays: float = 0
    _shares: dict[Design, float] = attrs.Factory(dict)
    """Each design's attainment in its last window at the bar."""

    def run(self) -> Asking[None]:
        layouts = list(self.job.fleet.copies[self.gpu])
        first_router = self.limits.routers[0]
        rows = yield [Trial(self._design(layout, first_router).values(), IDLE) for layout in layouts]
        self.idle = dict(zip(layouts, rows, strict=True))
        if not (layouts := [layout for layout in layouts if self.idle[layout].meets_targets]):
            return
        self._choose_window(self._design(layouts[0], first_router))
        # The router comes first, since a poor one could hide the differences between layouts.
        yield from self._enter(self._design(layouts[0], router) for router in self.limits.routers)
        best_router = next((design.router for design in self._ranked()), first_router)
        yield from self._enter(self._design(layout, best_router) for layout in layouts)
        promising = list(dict.fromkeys(design.layout for design in self._ranked()))
        pairs = product(promising[:_PROMISING_LAYOUTS], self.limits.routers)
        yield from self._enter(self._design(layout, router) for layout, router in pairs)
        yield from self._enter(self._pooled(promising[:_POOLED_LAYOUTS]))
        yield from self._enter([replace(design, host_gb=0) for design in self.finalists()])

    def finalists(self) -> list[Design]:
        """The best design of each of the best shapes."""
        best: dict[str, Design] = {}
        for design in self._ranked():
            if design in self.scales:
                best.setdefault(design.shape, design)
        return list(best.values())[: self.limits.top]

    def most_size(self, design: Design) -> int:
        """A copy of the model for each play is as far as more GPUs can help."""
        useful = min(_MOST_COPIES, max(_FEWEST_COPIES_ALLOWED, math.ceil(self._plays)))
        most_gpus = min(self.limits.max_gpus or math.inf, self.job.fleet.gpus(design, useful))
        return self.job.fleet.size_within(design, most_gpus)

    def trial(self, design: Design, size: int, load_divisor: int = 1) -> Trial:
        divided = {LOAD_DIVISOR: load_divisor} if load_divisor > 1 else {}
        return Trial({**design.values(), SIZE: size, **divided}, None, self._window_s)

    def _design(self, layout: str, router: RouterName) -> Design:
        """With the host tier, which costs no time, so that no layout loses for want of it. Finalists try without."""
        return self.job.fleet.with_host(Design(gpu=self.gpu, layout=layout, router=router), self.limits.host_gb)

    def _pooled(self, layouts: Sequence[str]) -> Iterable[Design]:
        if self.limits.no_pools or _POOL_ROUTER not in self.limits.routers:
            return
        for prefill, decode, share in product(layouts, layouts, _PREFILL_SHARES):
            design = replace(self._design(decode, _POOL_ROUTER), prefill_layout=prefill, prefill_share=share)
            yield self.job.fleet.with_host(design, self.limits.host_gb)

    def _choose_window(self, design: Design) -> None:
        """Shorter than a confirming window."""
        idle, options = self.idle[design.layout], self.job.options
        plays = options.lanes or (options.rate or 0) * (idle.play_time_mean_s or idle.duration_s or 1)
        self._plays = plays
        usual_s = usual_window_s(self.job.point(Trial(design.values(), IDLE)), idle, plays)
        turns = max(_TURNS_IN_A_WINDOW, _REQUESTS_IN_A_WINDOW / plays)
        enough_s = max(turns / (idle.requests_per_s or 1), 2 * (self.job.targets.play_time_s or 0))
        self._window_s = options.duration_s or float(f"{min(usual_s, enough_s):.2g}")

    def _enter(self, designs: Iterable[Design]) -> Asking[None]:
        waiting = [design for design in designs if design not in self._shares and self._is_deployable(design)]
        if waiting and not self._shares:
            yield from self._size_the_first(waiting.pop(0))
        for at in range(0, len(waiting), _AT_ONCE):
            batch = waiting[at : at + _AT_ONCE]
            while bars := {design: bar for design in batch if (bar := self._at_the_bar(design)).size}:
                rows = dict(zip(bars, (yield [self.trial(design, *bar) for design, bar in bars.items()]), strict=True))
                self._shares |= {design: row.attainment or 0 for design, row in rows.items()}
                batch = sorted((d for d in bars if rows[d].meets_targets), key=lambda d: -self._shares[d])
                if batch:  # The others wait, since this one may lower the bar enough to save sizing them.
                    best = batch.pop(0)
                    yield from self._size(best, bars[best], stride=_SLACK if self.scales else 2)

    def _size_the_first(self, design: Design) -> Asking[None]:
        self._shares[design] = 0
        guess = self.job.fleet.size_within(design, self._plays / _FIRST_PLAYS_FOR_A_GPU)
        if (start := self._scaled(design, max(1, guess))).size:
            yield from self._size(design, start, stride=2)

    def _size(self, design: Design, start: Scale, stride: float) -> Asking[None]:
        trial_at, most = partial(self.trial, design, load_divisor=start.load_divisor), self.most_size(design)
        size = yield from roughly_smallest(trial_at, start.size, most // start.load_divisor, stride)
        if not size:
            return
        if (finer := self._scaled(design, size * start.load_divisor)).load_divisor < start.load_divisor:
            yield from self._size(design, finer, _SLACK)
        else:
            (row,) = yield [trial_at(size)]
            self.scales[design], self._shares[design] = Scale(size, start.load_divisor), row.attainment or 0

    def _at_the_bar(self, design: Design) -> Scale:
        if not self.scales:
            return self._scaled(design, _MOST_COPIES)
        gpus = _SLACK * min(map(self._gpus, self.scales))
        size, load_divisor = self._scaled(design, self.job.fleet.size_within(design, gpus))
        return Scale(min(size, self.job.fleet.size_within(design, gpus / load_divisor)), load_divisor)

    def _scaled(self, design: Design, whole_size: int) -> Scale:
        """A large load is divided, but only as far as leaves enough copies to size it finely."""
        whole_size = min(whole_size, self.most_size(design))
        load_divisor = max(1, min(math.ceil(self._plays / _MOST_PLAYS), whole_size // _FEWEST_COPIES_IN_A_PART))
        return Scale(whole_size // load_divisor, load_divisor)

    def _gpus(self, design: Design) -> float:
        """For the whole load."""
        scale = self.scales.get(design)
        return self.job.fleet.gpus(design, scale.size) * scale.load_divisor if scale else math.inf

    def _ranked(self) -> list[Design]:
        """Among equals, the simplest to run comes first."""

        def rank(design: Design) -> tuple[float, bool, bool, bool, float]:
            is_sized, dp = design in self.scales, self.job.fleet.copies[self.gpu][design.layout].deployment.dp
            frills = bool(design.prefill_layout), is_sized and dp > 1, is_sized and design.host_gb > 0
            return self._gpus(design), *frills, -self._shares[design]

        return sorted(self._shares, key=rank)

    def _is_deployable(self, design: Design) -> bool:
        """TensorRT-LLM's data-parallel replicas share one address, behind which only Dynamo can choose."""
        deployment = self.job.fleet.copies[self.gpu][design.layout].deployment
        return deployment.engine != "trtllm" or deployment.dp == 1 or design.router == "dynamo-kv"
