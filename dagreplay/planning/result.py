"""A plan, opened."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from dagreplay.capacity.edge import CONFIDENCE
from dagreplay.capacity.rows import COLUMNS
from dagreplay.planning.plan_folder import Choice, PlanManifest, read_plan
from dagreplay.runs.summary import FLOOR_BOUND_SHARE
from dagreplay.runs.targets import Targets
from dagreplay.support.basics import PathLike
from dagreplay.support.display import Displayable, Table, format_ms, format_number, format_share
from graphcore.wording import counted, option

if TYPE_CHECKING:
    import polars as pl
    from plotly.graph_objects import Figure


class Plan(Displayable):
    """The result of `plan` or `load_plan`."""

    def __init__(self, folder: Path, manifest: PlanManifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.choices = manifest.choices
        self.targets = msgspec.convert(manifest.targets, Targets)

    @property
    def best(self) -> Choice | None:
        """The cheapest, or without prices, the one with the fewest GPUs."""
        return next(iter(self.choices), None)

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each layout and size that was simulated, as in plan.csv."""
        import polars as pl

        rows = [
            {name: getattr(one, name) for name in (*one.__struct_fields__[:-1], "output_tokens_per_gpu_s")}
            | {name: getattr(one.figures, name) for name in COLUMNS}
            for one in self.manifest.tried
        ]
        return pl.DataFrame(rows, infer_schema_length=None, strict=False)

    @property
    def exit_code(self) -> int:
        return int(not self.choices or bool(self.manifest.failures))

    def plot(self) -> "Figure":
        from dagreplay.reporting.plan_page import frontier_figure

        return frontier_figure(self)

    def to_dict(self) -> dict[str, Any]:
        shown = ("complete", "cautions", "choices", "without_answer", "reachable", "ruled_out", "failures")
        found = {name: msgspec.to_builtins(getattr(self.manifest, name)) for name in shown}
        return {"folder": str(self.folder), "verdict": self.verdict(), **found, "notes": self.doubts()}

    def tables(self) -> list[Table]:
        details = [self.choices_table(), self.service_table(), self.uncertainty_table(), *self.deployment_tables()]
        return [
            Table(title=f"Plan in {self.folder}", notes=[self.subject()]),
            *(details if self.choices else []),
            Table(title=self.verdict(), notes=self.warnings()),
        ]

    def subject(self) -> str:
        options, model = self.manifest.options, self.manifest.model
        load = counted(options["lanes"], "lane") if options["lanes"] else f"{options['rate']:g} plays a second"
        return f"{model['model']} on {model['engine']}, for {load}. Targets: {self.targets}."

    def verdict(self) -> str:
        if not self.manifest.complete:
            return f"INCOMPLETE: to resume, run the same command with {option('out', self.folder)}."
        if not (best := self.best):
            return "NO ANSWER: no layout meets the targets."
        what = f"{best.gpus:,} {best.gpu}, as {best.layout}"
        found = f"The cheapest is {what}, at {_money(best.cost.hour)} an hour" if best.cost else f"Fewest GPUs: {what}"
        return f"{found}. Allowing for noise and the estimate's error, it takes {_span(*_widest(best))} GPUs."

    def warnings(self) -> list[str]:
        """What must be read with the verdict."""
        manifest, outside = self.manifest, self.best and self.best.figures.outside_fit
        return [
            *manifest.cautions,
            *([f"{outside} The real server may be off by more than is allowed for here."] if outside else []),
            *self._on_close_calls(),
            *self._on_unlike_caches(),
            *(f"{gpu}: {why}" for gpu, why in manifest.without_answer.items()),
            *(f"A simulation FAILED, so a cheaper layout may exist: {error}" for error in manifest.failures),
        ]

    def _on_close_calls(self) -> Iterator[str]:
        for number, choice in enumerate(self.choices, 1):
            if missed := [share for share in choice.window_attainments if share < self.targets.attainment]:
                yield (
                    f"Layout {number} has no margin: it met the targets overall, but missed them in {len(missed)} of "
                    f"{len(choice.window_attainments)} windows, down to {min(missed):.1%}."
                )

    def _on_unlike_caches(self) -> Iterator[str]:
        precisions = {choice.gpu: choice.server["deployment"]["kv_precision"] for choice in self.choices}
        if len(set(precisions.values())) > 1:
            each = ", ".join(f"{precision} on {gpu}" for gpu, precision in precisions.items())
            yield f"The KV cache is {each}. To compare like with like, give {option('kv_precision')}."

    def choices_table(self) -> Table:
        is_priced = bool(self.manifest.gpu_price)
        costs = ("an hour", "M output tokens", "M tokens", "lane-month") if is_priced else ()
        rows = [
            (
                str(number),
                f"{choice.gpus:,} {choice.gpu}",
                choice.layout,
                choice.router or "-",
                f"{choice.host_gb:,.0f} GB" if choice.host_gb else "-",
                *(map(_money, msgspec.structs.astuple(choice.cost)) if choice.cost else ()),
            )
            for number, choice in enumerate(self.choices, 1)
        ]
        notes = [
            "Costs are for the GPUs alone, under this load at all hours. M tokens counts all input and output."
            if is_priced
            else f"Cost is unknown without {option('gpu_price')}, so these are ranked by their number of GPUs."
        ]
        if any(choice.host_gb for choice in self.choices):
            notes.append(f"Host memory is in all, and has no price here. {option('host_gb')} limits it for each GPU.")
        header = ("", "GPUs", "layout", "router", "host memory", *costs)
        return Table(title="Layouts that meet the targets", header=header, rows=rows, notes=notes, optional=costs[2:3])

    def service_table(self) -> Table:
        rows = [
            (
                str(number),
                format_share(choice.figures.attainment),
                format_ms(choice.figures.ttft_p90_ms),
                format_ms(choice.figures.itl_p90_ms),
                format_number(choice.figures.user_tokens_per_s),
                format_number((choice.figures.output_tokens_per_s or 0) / choice.gpus),
                format_share(choice.figures.cache_reuse),
                str(choice.figures.windows),
                choice.bottleneck or "-",
            )
            for number, choice in enumerate(self.choices, 1)
        ]
        header = ("", "met", "TTFT p90", "ITL p90", "tok/s/user", "tok/s/GPU", "reuse", "windows", "limited by")
        return Table(title="Under the whole load", header=header, rows=rows, optional=("windows", "reuse"))

    def uncertainty_table(self) -> Table:
        rows = [
            (
                str(number),
                _span(choice.gpus_low, choice.gpus_high),
                f"{choice.error:.0%}",
                _span(choice.gpus_if_faster, choice.gpus_if_slower),
                *(_cost_span(choice, name) for name in ("million_output_tokens", "lane_month") if choice.cost),
            )
            for number, choice in enumerate(self.choices, 1)
        ]
        costs = ("M output tokens", "lane-month") if self.manifest.gpu_price else ()
        header = ("", "GPUs, by noise", "error", "GPUs, by error", *costs)
        notes = [
            f"Noise is the search's, with {CONFIDENCE:.0%} confidence. The error in step times is one that nine of ten "
            "such estimates stayed within, and its GPUs are what a server that much faster or slower needs.",
            *self.doubts(),
        ]
        return Table(title="Uncertainty", header=header, rows=rows, notes=notes)

    def deployment_tables(self) -> list[Table]:
        return [
            Table(
                title=f"To deploy {number} (simulated by {self.folder / choice.file})",
                notes=[*(f"{role}: {command}" for role, command in choice.commands.items()), *choice.notes],
            )
            for number, choice in enumerate(self.choices, 1)
        ]

    def doubts(self) -> list[str]:
        return list(self._doubts())

    def _doubts(self) -> Iterator[str]:
        numbered = list(enumerate(self.choices, 1))
        if close := [str(number) for number, choice in numbered[1:] if _may_be_cheaper(choice, self.choices[0])]:
            yield f"Noise alone could put {' or '.join(close)} level with 1, or ahead of it."
        if open_ended := [str(number) for number, choice in numbered if not (choice.gpus_low and choice.gpus_high)]:
            yield f"The interval of {' and '.join(open_ended)} is open. Try a larger {option('budget_requests')}."
        if unsteady := [str(number) for number, choice in numbered if choice.figures.not_steady]:
            yield f"Most windows of {' and '.join(unsteady)} were not steady. Try a longer {option('duration_s')}."
        if any((choice.figures.floor_gated_share or 0) > FLOOR_BOUND_SHARE for choice in self.choices):
            yield f"The recording sets the pace of plays. To let the server set it, use {option('floors', 'roots')}."


def _money(amount: float | None) -> str:
    return (
        "-"
        if amount is None
        else f"{amount:,.2f}"
        if 1 <= amount < 1000
        else f"{amount:.3g}"
        if amount < 1
        else f"{amount:,.0f}"
    )


def _span(low: int | None, high: int | None) -> str:
    if low is None or high is None:
        return f"{low:,} or more" if low else f"up to {high:,}" if high else "unknown"
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _widest(choice: Choice) -> tuple[int, int | None]:
    """The ends of both ranges together. If either has no upper end, neither has this."""
    low = min(gpus for gpus in (choice.gpus, choice.gpus_low, choice.gpus_if_faster) if gpus)
    return low, choice.gpus_if_slower and choice.gpus_high and max(choice.gpus_if_slower, choice.gpus_high)


def _cost_span(choice: Choice, name: str) -> str:
    if (amount := getattr(choice.cost, name)) is None:
        return "-"
    low, high = (gpus and _money(amount * gpus / choice.gpus) for gpus in _widest(choice))
    return f"{low} or more" if not high else f"{low}" if low == high else f"{low} to {high}"


def _may_be_cheaper(other: Choice, best: Choice) -> bool:
    def cost(choice: Choice, gpus: int | None) -> float:
        return (gpus or choice.gpus) * (choice.cost.hour / choice.gpus if choice.cost else 1)

    return cost(other, other.gpus_low) <= cost(best, best.gpus_high)


def load_plan(folder: PathLike) -> Plan:
    """Open a plan's folder, finished or not."""
    return Plan(Path(folder), read_plan(Path(folder)))
