"""Commands that read a trace and run nothing."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import dagreplay
from dagreplay.cli.shared import (
    DEFAULT_READ,
    NO_TRANSFORM,
    Json,
    Overwrite,
    Read,
    Traces,
    Transform,
    keywords,
    show,
    show_path,
)


def inspect(
    traces: Traces,
    /,
    *,
    lanes: Annotated[int | None, Parameter(help="Give the shortest duration on this many lanes.")] = None,
    json: Json = False,
    transform: Transform = NO_TRANSFORM,
    read: Read = DEFAULT_READ,
) -> int:
    return show(lambda: dagreplay.inspect(traces, lanes=lanes, **keywords(transform, read)), json=json)


def convert(
    traces: Traces,
    /,
    *,
    out: Annotated[Path, Parameter(help="The file to write; gzipped if it ends in .gz.")],
    overwrite: Overwrite = False,
    json: Json = False,
    transform: Transform = NO_TRANSFORM,
    read: Read = DEFAULT_READ,
) -> None:
    show_path(dagreplay.convert(traces, out, overwrite=overwrite, **keywords(transform, read)), json=json)
