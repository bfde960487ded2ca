"""The outcome of a calibration."""

from pathlib import Path
from typing import Any

import attrs
import msgspec

from dagreplay.calibration.coefficients import FRONTEND_KEYS, STEP_KEYS
from dagreplay.calibration.validation import Check, Miss
from dagreplay.runs.load_range import describe_range
from dagreplay.support.display import Displayable, Table, format_ms, format_share
from sim.config import Batching

MAX_ERROR = 0.25
_ROUGH_FROM_ERROR = 0.1
_ROUGH_FIT = (
    "The fit is rough. Check that the base file has the server's limits, that nothing else was using the server, "
    "and that the runs have enough requests with replies of ten tokens or more."
)
_METRICS = {"ttft": "median TTFT", "itl": "mean ITL", "latency": "mean latency"}


@attrs.frozen(repr=False)
class Calibration(Displayable):
    config: Batching
    origins: dict[str, str]
    """For each limit and switch that the base file left open, where its value comes from."""
    undetermined: list[str]
    checks: list[Check]
    notes: list[str]
    path: Path | None = None

    @property
    def server(self) -> dict[str, Any]:
        """The fitted server, for `simulate`, `sweep` or `serve`."""
        return dict(msgspec.to_builtins(self.config))

    @property
    def error(self) -> float:
        """The largest relative error, of any run, in TTFT, ITL or latency."""
        return max(miss.worst for check in self.checks for miss in check.misses.values())

    @property
    def exit_code(self) -> int:
        return int(self.error > MAX_ERROR)

    def to_dict(self) -> dict[str, Any]:
        def miss(found: Miss) -> dict[str, float]:
            return {**attrs.asdict(found), "error": found.error}

        return {
            "passed": not self.exit_code,
            "error": self.error,
            "server": self.server,
            "step": self.server["step"],
            "origins": self.origins,
            "undetermined": self.undetermined,
            "checks": [
                {**attrs.asdict(check), "misses": {name: miss(found) for name, found in check.misses.items()}}
                for check in self.checks
            ],
            "notes": self.notes,
            "path": self.path and str(self.path),
        }

    def tables(self) -> list[Table]:
        if self.exit_code:
            verdict = f"FAILED: an error is over {MAX_ERROR:.0%}, so nothing was written."
        else:
            verdict = f"OK: wrote {self.path}" if self.path else "OK"
        scope = f"It holds for {describe_range(self.config.fitted)}. Outside that, its error is unknown."
        return [
            Table(header=("key", "value", ""), rows=self._key_rows()),
            Table(
                title="The fitted server, simulating the runs that it was fitted to",
                header=("run", "metric", "measured", "simulated", "error", "in deciles"),
                rows=[row for check in self.checks for row in _check_rows(check)],
                notes=[*self.notes, *[_ROUGH_FIT] * (self.error > _ROUGH_FROM_ERROR)],
            ),
            Table(title=verdict, notes=[scope] * (not self.exit_code)),
        ]

    def _key_rows(self) -> list[tuple[str, str, str]]:
        server, step = self.server, self.server["step"]
        fitted = {key: step[key] for key in (*STEP_KEYS, "token_ms", "short_prompt_tokens")} | {
            key: server[key] for key in FRONTEND_KEYS
        }
        curve = ", ".join(f"{ms:.3g} ms at {tokens}" for tokens, ms in step["token_curve"])
        return [
            *((key, str(server[key]).lower(), origin) for key, origin in self.origins.items()),
            *((key, f"{ms:.4g}", "not determined" * (key in self.undetermined)) for key, ms in fitted.items()),
            *[("token_curve", "", curve)] * bool(curve),
        ]


def _check_rows(check: Check) -> list[tuple[str, ...]]:
    rows = [
        (
            _METRICS[name],
            format_ms(miss.measured_ms),
            format_ms(miss.simulated_ms),
            f"{miss.error:+.1%}",
            format_share(miss.decile_error),
        )
        for name, miss in check.misses.items()
    ]
    if check.cache_reuse:
        rows.append(("cache reuse", format_share(check.cache_reuse[0]), format_share(check.cache_reuse[1]), "", ""))
    return [("" if number else check.run, *row) for number, row in enumerate(rows)]
