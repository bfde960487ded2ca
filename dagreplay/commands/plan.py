"""`plan`: which GPUs, how many, and at what cost."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import attrs

from dagreplay.capacity.options import CoreOptions
from dagreplay.capacity.sweeping import Runner, open_pool
from dagreplay.hardware.catalogue import find_gpu, find_model
from dagreplay.hardware.library import library_name
from dagreplay.planning.findings import record_findings
from dagreplay.planning.options import Offer, PlanOptions
from dagreplay.planning.plan_folder import PLAN_CSV, PlanManifest, prepare_plan_folder, write_plan
from dagreplay.planning.result import Plan
from dagreplay.planning.searching import PlanSearch
from dagreplay.planning.stock import prices_of, stock_for, within_context
from dagreplay.planning.trials import Job
from dagreplay.runs.targets import Targets
from dagreplay.runs.writer import new_folder
from dagreplay.support.basics import PathLike, as_stored
from dagreplay.support.interrupts import Interrupted, signals_raised
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import OutputFolder
from dagreplay.support.progress import progress_bar
from dagreplay.support.version import VERSION
from dagreplay.traces.graph_file import write_graph
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import TraceLike, loaded_trace
from graphcore.errors import InputError
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from graphcore.wording import option


@with_keywords
def plan(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    offer: Offer,
    replay: ReplayOptions,
    targets: Targets,
    limits: PlanOptions,
    cores: CoreOptions,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Plan:
    """Find the cheapest layouts of a model, on each type of GPU, that carry a steady load within the targets.

    It needs the `hardware` extra. An `out` that holds part of the same plan is resumed.
    """
    if not targets:
        raise InputError(
            f"A plan needs a target. Add {option('ttft_ms')}, {option('itl_ms')} or {option('play_time_s')}."
        )
    model, gpus = find_model(offer.model), list(dict.fromkeys(find_gpu(name).name for name in offer.gpu))
    prices, context_tokens = prices_of(offer, gpus), offer.context_tokens or model.facts.context_tokens
    loaded = loaded_trace(trace, shaping, read_options)
    options = loaded.replay_options(attrs.evolve(replay, steady=True))
    if not (options.lanes or options.rate):
        raise InputError(f"A plan needs a load. Add {option('lanes')} or {option('rate')}.")
    options.settled(targets.play_time_s)
    loaded, cautions = within_context(loaded, context_tokens)
    if model.is_stand_in:
        cautions.append(f"The model's sizes and context limit are those of {model.facts.path}.")
    loaded.warn_of_estimates()
    stock = stock_for(offer, gpus, loaded, context_tokens, limits.max_gpus)
    served = {key: value for key, value in attrs.asdict(offer).items() if key not in ("gpu", "gpu_price")}
    manifest = PlanManifest(
        dagreplay_version=VERSION,
        started_at=datetime.now(UTC).isoformat(),
        sources=[attrs.asdict(source) for source in loaded.sources],
        trace_digest=write_graph(loaded.graph),
        options=as_stored({**loaded.options(), **attrs.asdict(options)}),
        model=as_stored({**served, "model": model.name, "shape": model.facts.shape, "library": library_name()}),
        targets=as_stored(attrs.asdict(targets)),
        gpu_price=prices,
        cautions=[*cautions, *loaded.cautions(sets_arrivals=True, steady=True)],
        without_answer=stock.unusable,
        ruled_out=stock.ruled_out,
    )
    search = PlanSearch(Job(stock.fleet, options, targets), limits)
    folder = OutputFolder(new_folder("plan") if out is None else Path(out), "plan", loaded.files)
    with folder.locked():
        prepare_plan_folder(folder, manifest, overwrite=overwrite)
        try:
            with (
                signals_raised(),
                closing(open_pool(loaded.graph, cores.jobs, cores.ray)) as pool,
                progress_bar("Planning", search.usual_trials) as show,
            ):
                nearly_all = int(0.99 * search.usual_trials)
                search.run(Runner(folder.path, search.job.point, pool, lambda done: show(min(done, nearly_all)), []))
        except Interrupted as interrupt:
            interrupt.result = _conclude(folder.path, manifest)
            raise
        record_findings(search, folder.path, manifest)
        manifest.complete = True
        return _conclude(folder.path, manifest)


def _conclude(folder: Path, manifest: PlanManifest) -> Plan:
    # Imported only now, so that the workers need not wait for the plotting libraries.
    from dagreplay.reporting.exports import write_csv
    from dagreplay.reporting.page import report

    write_plan(folder, manifest)
    result = Plan(folder, manifest)
    with replacing(folder / PLAN_CSV) as file:
        write_csv(result.table, file)
    report(result)
    return result
