"""How like a trace its imitation is, in the figures that decide how much of it a server can carry."""

from collections.abc import Callable

import attrs
import numpy as np

from dagreplay.support.display import Table, format_number
from dagreplay.traces.generating.distribution import Floats
from dagreplay.traces.generating.draws import Counts
from dagreplay.traces.generating.measuring import Measured

_CAPPED_PAUSE_S = 10
_FAR_OFF = 0.2
_CAUTION = "Capacities can differ by more than these means do. Before you rely on the profile, sweep both traces."


def _new_tokens(trace: Measured) -> Floats:
    return (trace.prompt_tokens - trace.seen_tokens).astype(float)


def _mean_of_top_tenth(values: Floats | Counts) -> float:
    """Steadier than p90, which jumps where about one request in ten is a first turn."""
    tenth = len(values) / 10
    return float(np.sort(values)[::-1] @ np.clip(tenth - np.arange(len(values)), 0, 1) / tenth)


def _mean_pause_s(trace: Measured, at_most_s: float = np.inf) -> float:
    return float(np.minimum(trace.pause_s, at_most_s)[trace.waits].sum() / max(1, trace.waits.sum()))


FIGURES: dict[str, Callable[[Measured], float | np.floating]] = {
    "requests in a play": lambda trace: len(trace.prompt_tokens) / len(trace.arrival_s),
    "prompt tokens": lambda trace: trace.prompt_tokens.mean(),
    "prompt tokens, top tenth": lambda trace: _mean_of_top_tenth(trace.prompt_tokens),
    "new prompt tokens": lambda trace: _new_tokens(trace).mean(),
    "new prompt tokens, top tenth": lambda trace: _mean_of_top_tenth(_new_tokens(trace)),
    # What attention costs in prefill, and in decode.
    "new x prompt tokens, millions": lambda trace: np.mean(_new_tokens(trace) * trace.prompt_tokens) / 1e6,
    "output x prompt tokens, millions": lambda trace: np.mean(trace.output_tokens / 1e6 * trace.prompt_tokens),
    "output tokens": lambda trace: trace.output_tokens.mean(),
    "pause, s": _mean_pause_s,
    f"pause capped at {_CAPPED_PAUSE_S} s": lambda trace: _mean_pause_s(trace, _CAPPED_PAUSE_S),
    "requests in flight in a busy play": lambda trace: trace.in_flight,
}
"""Means over requests, unless the name says otherwise."""


@attrs.frozen
class Likeness:
    figures: dict[str, tuple[float, float]]
    """By name: the original's and the imitation's."""

    @classmethod
    def of(cls, original: Measured, imitation: Measured) -> "Likeness":
        return cls({name: (float(figure(original)), float(figure(imitation))) for name, figure in FIGURES.items()})

    def far_off(self) -> list[str]:
        return [name for name, (real, made) in self.figures.items() if abs(made - real) > _FAR_OFF * real]

    def table(self) -> Table:
        rows = [
            (name, format_number(real), format_number(made), f"{made / real - 1:+.0%}" if real else "-")
            for name, (real, made) in self.figures.items()
            if real or made
        ]
        return Table(header=("mean", "original", "generated", "change"), rows=rows, notes=[_CAUTION])
