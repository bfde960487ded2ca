"""The options that several commands share, and how results are printed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from dagreplay.support.display import Displayable, print_tables
from dagreplay.support.interrupts import Interrupted
from dagreplay.traces.reading import ReadOptions
from graphcore.transforms import TraceOptions

TRACE_GROUPS: dict[type, str] = {TraceOptions: "Trace options", ReadOptions: "Trace options"}

Traces = Annotated[list[str], Parameter(name="TRACE", help="Files or folders, or - for standard input.")]
Out = Annotated[Path | None, Parameter(help="The folder to write. By default, a new one under runs/.")]
Overwrite = Annotated[bool, Parameter(help="Replace what --out already holds.")]
Json = Annotated[bool, Parameter(help="Print the result as JSON.")]


def show(compute: Callable[[], Displayable], *, json: bool) -> int:
    """Prints a command's result, even one that a signal cut short, and returns its exit code."""
    try:
        result = compute()
    except Interrupted as interrupt:
        if isinstance(interrupt.result, Displayable):
            with suppress(OSError):  # After SIGHUP there is no terminal to print to.
                _print(interrupt.result, json)
        raise
    _print(result, json)
    return int(getattr(result, "exit_code", 0))


def _print(result: Displayable, json: bool) -> None:
    if json:
        print(msgspec.json.format(msgspec.json.encode(result.to_dict())).decode())
    else:
        print_tables(result.tables())


def show_path(path: Path, *, json: bool) -> None:
    print(msgspec.json.encode({"path": str(path)}).decode() if json else path)
