"""A plan's search from start to end."""

from collections.abc import Sequence

import attrs

from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.sweep_folder import Trial
from dagreplay.capacity.sweeping import Runner
from dagreplay.planning.confirming import Confirmation
from dagreplay.planning.options import PlanOptions
from dagreplay.planning.screening import Screening
from dagreplay.planning.trials import Asking, Job

_USUAL_TRIALS_FOR_A_GPU, _USUAL_TRIALS_FOR_A_LAYOUT, _USUAL_TRIALS_FOR_A_FINALIST = 30, 3, 22


@attrs.define
class PlanSearch:
    job: Job
    limits: PlanOptions
    screenings: list[Screening] = attrs.Factory(list)
    confirmations: list[Confirmation] = attrs.Factory(list)
    trials: dict[bytes, tuple[Trial, PointRow]] = attrs.Factory(dict)
    """Those that this search asked for. The folder may hold more."""

    @property
    def usual_trials(self) -> int:
        """About how many it will ask for."""
        return sum(
            _USUAL_TRIALS_FOR_A_GPU
            + _USUAL_TRIALS_FOR_A_LAYOUT * len(layouts)
            + _USUAL_TRIALS_FOR_A_FINALIST * min(self.limits.top, len(layouts))
            for layouts in self.job.fleet.copies.values()
        )

    def run(self, runner: Runner) -> None:
        """Each type of GPU is searched alone, so that every type gets its answer and prices change no simulation."""
        self.screenings = [Screening(self.job, gpu, self.limits) for gpu in self.job.fleet.copies]
        self._together(runner, [screening.run() for screening in self.screenings])
        self.confirmations = [Confirmation(own, design) for own in self.screenings for design in own.finalists()]
        self._together(runner, [confirmation.run() for confirmation in self.confirmations])
        sized = [confirmation for confirmation in self.confirmations if confirmation.size]
        self._together(runner, [step() for own in sized for step in (own.if_faster, own.if_slower, own.curve)])

    def _together(self, runner: Runner, askers: Sequence[Asking[None]]) -> None:
        runner.run_together(map(self._noted, askers))

    def _noted(self, asker: Asking[None]) -> Asking[None]:
        trials = next(asker, None)
        while trials is not None:
            rows = yield trials
            self.trials |= {trial.key(): (trial, row) for trial, row in zip(trials, rows, strict=True)}
            try:
                trials = asker.send(rows)
            except StopIteration:
                return
