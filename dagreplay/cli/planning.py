"""Commands that ask what if."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import dagreplay
from dagreplay.calibration.options import MeasureOptions
from dagreplay.capacity.options import CoreOptions, SweepOptions
from dagreplay.cli.flags import with_flags
from dagreplay.cli.shared import TRACE_GROUPS, Json, Overwrite, Traces, show
from dagreplay.hardware.options import Hardware, LayoutOptions
from dagreplay.runs.targets import Targets
from dagreplay.server_files.loading import ServerOptions
from graphcore.options import ReplayOptions
from live.options import LiveOptions


@with_flags(
    {
        SweepOptions: "Sweep",
        CoreOptions: "Sweep",
        ServerOptions: "Server",
        LiveOptions: "Measuring a real server, with --url",
        ReplayOptions: "Load",
        Targets: "Targets",
        **TRACE_GROUPS,
    }
)
def sweep(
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
    return show(lambda: dagreplay.sweep(traces, out, overwrite=overwrite, **options), json=json)


@with_flags({Hardware: "Deployment", LayoutOptions: "Layout"})
def estimate(
    *,
    out: Annotated[Path | None, Parameter(help="The server file to write.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> int:
    return show(lambda: dagreplay.estimate(out, overwrite=overwrite, **options), json=json)


@with_flags(
    {
        ServerOptions: "The base, with the server's limits",
        LiveOptions: "Measuring a server",
        MeasureOptions: "Measuring a server",
    }
)
def calibrate(
    *folders: Annotated[Path, Parameter(name="DIR", help="The runs to fit to, best at different loads.")],
    out: Annotated[Path | None, Parameter(help="The server file to write.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> int:
    return show(lambda: dagreplay.calibrate(folders, out, overwrite=overwrite, **options), json=json)
