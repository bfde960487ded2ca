"""The outcome of a calibration."""

from pathlib import Path
from typing import Any

import attrs
import msgspec

from dagreplay.calibration.step_regression import COEFFICIENTS
from dagreplay.support.display import Displayable, Table, format_share
from graphcore.wording import counted
from sim.config import Batching, Step

MAX_ERROR = 0.25
_POOR_FIT = (
    "The fit is rough. Check that the base file has the server's limits, that nothing else was using the server, "
    "and that the run has enough requests with replies of ten tokens or more."
)
REPLAYS = {"observed_starts": "at the observed starts", "whole_trace": "replaying the trace"}


@attrs.frozen(repr=False)
class Calibration(Displayable):
    config: Batching
    base: Step
    undetermined: list[str]
    held_out: dict[str, dict[str, float]]
    notes: list[str]
    path: Path | None = None

    @property
    def server(self) -> dict[str, Any]:
        """The fitted server, for `simulate`, `sweep` or `serve`."""
        return dict(msgspec.to_builtins(self.config))

    @property
    def error(self) -> float:
        """The median relative error in request latency on the held-out plays, in the better of two replays.

        Even exact coefficients can score badly in one. At the observed starts, a saturated server's queue drifts;
        replaying the trace, requests meet other neighbours than they did.
        """
        return min(errors["median_latency_error"] for errors in self.held_out.values())

    @property
    def exit_code(self) -> int:
        return int(self.error > MAX_ERROR)

    @property
    def _is_rough(self) -> bool:
        biases = (abs(errors["mean_latency_error"]) for errors in self.held_out.values())
        return self.error > MAX_ERROR or min(biases) > MAX_ERROR / 2

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": not self.exit_code,
            "error": self.error,
            "step": self.server["step"],
            "undetermined": self.undetermined,
            "held_out": self.held_out,
            "notes": self.notes,
            "path": self.path and str(self.path),
        }

    def tables(self) -> list[Table]:
        rows = [
            (
                name,
                *(f"{getattr(step, name):.4g}" for step in (self.base, self.config.step)),
                "not determined by this run" * (name in self.undetermined),
            )
            for name in COEFFICIENTS
        ]
        errors = [
            (
                label,
                format_share(self.held_out[name]["median_latency_error"]),
                *(f"{self.held_out[name][key]:+.1%}" for key in ("mean_latency_error", "mean_ttft_error")),
            )
            for name, label in REPLAYS.items()
        ]
        held = self.held_out["observed_starts"]
        if self.exit_code:
            verdict = f"FAILED: the error is over {MAX_ERROR:.0%}, so nothing was written."
        else:
            verdict = f"OK: wrote {self.path}" if self.path else "OK"
        return [
            Table(header=("coefficient", "base", "fit", ""), rows=rows),
            Table(
                title=f"Error on {counted(int(held['requests']), 'request')} "
                f"of {counted(int(held['plays']), 'held-out play')}",
                header=("", "median, in latency", "in mean latency", "in mean TTFT"),
                rows=errors,
                notes=[*self.notes, *[_POOR_FIT] * self._is_rough],
            ),
            Table(title=verdict),
        ]
