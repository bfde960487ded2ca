"""From a finished search to the choices, their costs and their server files."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import attrs
import msgspec
from msgspec.structs import replace

from dagreplay.capacity.rows import PointRow, pooled
from dagreplay.capacity.search import interval
from dagreplay.capacity.sweep_folder import IDLE
from dagreplay.hardware.library import library_name
from dagreplay.planning.confirming import Confirmation
from dagreplay.planning.deploying import commands_of, deployment_notes
from dagreplay.planning.designs import Design
from dagreplay.planning.plan_folder import Choice, Cost, PlanManifest, Tried, write_server_file
from dagreplay.planning.screening import Screening
from dagreplay.planning.searching import PlanSearch
from dagreplay.planning.trials import LOAD_DIVISOR, SIZE
from dagreplay.runs.targets import Targets
from dagreplay.server_files.writing import to_toml
from graphcore.wording import counted, option
from sim.config import Batching

HOURS_IN_A_MONTH = 730


def record_findings(search: PlanSearch, folder: Path, manifest: PlanManifest) -> None:
    found = [_choice(own, manifest.gpu_price) for own in search.confirmations if own.size]
    manifest.choices = sorted(found, key=_rank)
    for choice in manifest.choices:
        comments = [
            f"Planned by dagreplay, with {library_name()}.",
            *manifest.cautions,
            *(f"Start {role}: {command}" for role, command in choice.commands.items()),
            *choice.notes,
        ]
        stem = re.sub(r"\W+", "-", f"{choice.gpus}x{choice.gpu} " + re.sub(r"\d+ x | (?=\d+\b)", "", choice.layout))
        text = to_toml(msgspec.convert(choice.server, Batching), comments)
        choice.file = write_server_file(folder, manifest, stem, text)
    manifest.tried = _tried(search)
    manifest.failures = list(
        dict.fromkeys(row.error or "" for _, row in search.trials.values() if row.status == "failed")
    )
    for screening in search.screenings:
        if all(choice.gpu != screening.gpu for choice in found):
            _explain_no_answer(screening, manifest)
        else:
            manifest.ruled_out += [
                f"{screening.gpu}, {layout}: even when idle it meets the targets for only {row.attainment:.1%}."
                for layout, row in screening.idle.items()
                if row.meets_targets is False
            ]


def cost_of(gpus: int, gpu_price: float, figures: PointRow, lanes: float | None) -> Cost:
    hour, output_per_s = gpus * gpu_price, figures.output_tokens_per_s or 0

    def for_a_million(tokens_per_s: float) -> float | None:
        return 1e6 * hour / (3600 * tokens_per_s) if tokens_per_s else None

    return Cost(
        hour=hour,
        million_output_tokens=for_a_million(output_per_s),
        million_tokens=for_a_million(output_per_s + (figures.input_tokens_per_s or 0)),
        lane_month=HOURS_IN_A_MONTH * hour / lanes if lanes else None,
    )


def _rank(choice: Choice) -> tuple[float, float, float]:
    """Among equals, the one that has least to lose from the estimate's error comes first."""
    return choice.cost.hour if choice.cost else choice.gpus, choice.gpus_if_slower or math.inf, choice.error


def _choice(confirmation: Confirmation, gpu_price: Mapping[str, float]) -> Choice:
    design, job, edge, size = confirmation.design, confirmation.screening.job, confirmation.edge, confirmation.size
    assert edge and size

    def gpus_at(other_size: float | None) -> int | None:
        return job.fleet.gpus(design, int(other_size)) if other_size else None

    server, gpus = job.fleet.server(design, size), job.fleet.gpus(design, size)
    if server.total_replicas == 1:
        server = replace(server, router=Batching().router)
    figures = pooled(confirmation.windows[size], job.targets.attainment)
    smaller = [pooled(confirmation.windows[value], job.targets.attainment) for value in edge.values[edge.best :]]
    low, high = interval(edge, "replicas")
    price = gpu_price.get(design.gpu)
    return Choice(
        gpu=design.gpu,
        gpus=gpus,
        layout=_layout_in_words(design, server),
        router=design.router if server.total_replicas > 1 else None,
        host_gb=_host_gb(design, server),
        cost=cost_of(gpus, price, figures, job.options.lanes or figures.mean_plays) if price else None,
        gpus_low=gpus_at(low),
        gpus_high=gpus_at(high),
        error=confirmation.error,
        gpus_if_faster=gpus_at(confirmation.size_if_faster),
        gpus_if_slower=gpus_at(confirmation.size_if_slower),
        bottleneck=smaller[0].bottleneck if smaller else None,
        figures=figures,
        window_attainments=[row.attainment or 0 for row in confirmation.windows[size]],
        server=msgspec.to_builtins(server),
        commands=commands_of(server),
        notes=[*deployment_notes(server), f"The times are {server.basis.source}."],
    )


def _layout_in_words(design: Design, server: Batching) -> str:
    own = f"{server.replicas // server.deployment.dp} x {design.layout}"
    if not (prefill := server.prefill):
        return own
    return f"prefill {prefill.replicas // prefill.deployment.dp} x {design.prefill_layout}; decode {own}"


def _host_gb(design: Design, server: Batching) -> float:
    return design.host_gb * ((server.prefill or server).pool_gpus or 0)


def _tried(search: PlanSearch) -> list[Tried]:
    windows: dict[tuple[Design, int, int, bool], list[PointRow]] = {}
    for trial, row in search.trials.values():
        design = msgspec.convert(trial.values, Design)
        if trial.window != IDLE and row.status != "failed" and design.slowness == 1:
            key = design, trial.values[SIZE], trial.values.get(LOAD_DIVISOR, 1), trial.window is None
            windows.setdefault(key, []).append(row)
    tried = []
    for (design, size, load_divisor, is_screening), rows in windows.items():
        server = search.job.fleet.server(design, size)
        tried.append(
            Tried(
                gpu=design.gpu,
                gpus=search.job.fleet.gpus(design, size),
                layout=_layout_in_words(design, server),
                router=design.router if server.total_replicas > 1 else None,
                host_gb=_host_gb(design, server),
                load_divisor=load_divisor,
                is_screening=is_screening,
                figures=pooled(rows, search.job.targets.attainment),
            )
        )
    return sorted(tried, key=lambda one: (one.gpu, one.gpus * one.load_divisor, -(one.figures.attainment or 0)))


def _explain_no_answer(screening: Screening, manifest: PlanManifest) -> None:
    gpu, max_gpus = screening.gpu, screening.limits.max_gpus
    layout, idle = min(screening.idle.items(), key=lambda pair: _loosening(pair[1], screening.job.targets))
    tried = [one for one in manifest.tried if one.gpu == gpu]
    tried = [one for one in tried if not one.is_screening] or tried
    if idle.meets_targets is False:
        text = f"Even an idle server misses the targets: the nearest, {layout}, has {idle.attainment:.1%}."
        if idle.reachable:
            manifest.reachable[gpu] = idle.reachable
            text += f" With one play at a time it would meet {attrs.evolve(screening.job.targets, **idle.reachable)}."
    elif tried:
        best = max(tried, key=lambda one: one.figures.attainment or 0)
        share = f" under 1/{best.load_divisor} of the load" * (best.load_divisor > 1)
        within = f" within {option('max_gpus', max_gpus)}" if max_gpus else ""
        text = (
            f"No layout was shown to meet the targets{within}. "
            f"The best had {best.figures.attainment:.1%}{share}: {best.layout}, on {counted(best.gpus, 'GPU')}."
        )
    else:
        text = "No layout could be simulated under the load."
    manifest.without_answer[gpu] = text


def _loosening(idle: PointRow, targets: Targets) -> float:
    """How many times looser the targets must be, together, for an idle server to meet them."""
    if not idle.reachable:
        return 1 if idle.meets_targets else math.inf
    return float(math.prod(limit / getattr(targets, name) for name, limit in idle.reachable.items()))
