"""`inspect`: the first look at a workload, as tables and as a page of plots."""

from pathlib import Path

from dagreplay.analysis.overview import Overview, overview_of
from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import is_report, require_replaceable
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import TraceLike, loaded_trace
from graphcore.errors import require_count
from graphcore.transforms import TraceOptions
from graphcore.wording import option


@with_keywords
def inspect(
    trace: TraceLike,
    *,
    lanes: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Overview:
    """Validate a trace, and give its size, its spreads, and the reuse that a cache of each size would give.

    With `lanes`, that many plays run at a time. With `out`, a page of plots is written there too.
    """
    require_count(option("lanes"), lanes)
    with collector_paused():
        loaded = loaded_trace(trace, shaping, read_options)
        if out is not None:
            require_replaceable(Path(out), overwrite=overwrite or is_report(Path(out)), inputs=loaded.files)
        overview = overview_of(loaded, lanes)
    if out is not None:
        from dagreplay.reporting.overview_page import overview_page  # Plotting libraries are slow to import.

        with replacing(Path(out)) as file:
            file.write(overview_page(overview, loaded))
        log.info(f"The plots are in {out}.")
    return overview
