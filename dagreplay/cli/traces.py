"""Commands that read a trace and run nothing."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import dagreplay
from dagreplay.cli.flags import with_flags
from dagreplay.cli.shared import TRACE_GROUPS, Json, Overwrite, Traces, show, show_path


@with_flags(TRACE_GROUPS)
def inspect(
    traces: Traces,
    /,
    *,
    lanes: Annotated[int | None, Parameter(help="Take this many plays at a time, not each at its own time.")] = None,
    out: Annotated[Path | None, Parameter(help="Also write a page of plots to this HTML file.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> int:
    return show(lambda: dagreplay.inspect(traces, lanes=lanes, out=out, overwrite=overwrite, **options), json=json)


@with_flags(TRACE_GROUPS)
def convert(
    traces: Traces,
    /,
    *,
    out: Annotated[Path, Parameter(help="The file to write; gzipped if it ends in .gz.")],
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> None:
    show_path(dagreplay.convert(traces, out, overwrite=overwrite, **options), json=json)
