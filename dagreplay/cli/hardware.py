"""The command that chooses hardware."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import dagreplay
from dagreplay.capacity.options import CoreOptions
from dagreplay.cli.flags import with_flags
from dagreplay.cli.shared import TRACE_GROUPS, Json, Overwrite, Traces, show
from dagreplay.planning.options import Offer, PlanOptions
from dagreplay.runs.targets import Targets
from graphcore.options import ReplayOptions


@with_flags(
    {
        Offer: "Model and GPUs",
        ReplayOptions: "Load",
        Targets: "Targets",
        PlanOptions: "Search",
        CoreOptions: "Search",
        **TRACE_GROUPS,
    }
)
def plan(
    traces: Traces,
    /,
    *,
    out: Annotated[
        Path | None, Parameter(help="The folder to write, or to resume. By default, a new one under runs/.")
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> int:
    return show(lambda: dagreplay.plan(traces, out, overwrite=overwrite, **options), json=json)
