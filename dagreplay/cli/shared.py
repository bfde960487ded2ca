"""The options that several commands share, and how results are printed."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec
from cyclopts import Group, Parameter

from dagreplay.display import Displayable, print_tables
from dagreplay.interrupts import Interrupted
from dagreplay.traces.reading import ReadOptions
from graphcore.errors import InputError
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions

_TRACE_GROUP = Group.create_ordered("Trace options")

Traces = Annotated[list[str], Parameter(name="TRACE", help="Files or folders, or - for standard input.")]
Transform = Annotated[TraceOptions, Parameter(name="*", group=_TRACE_GROUP)]
Read = Annotated[ReadOptions, Parameter(name="*", group=_TRACE_GROUP)]
Replay = Annotated[ReplayOptions, Parameter(name="*")]
Out = Annotated[Path | None, Parameter(help="The folder to write. By default, a new one under runs/.")]
Overwrite = Annotated[bool, Parameter(help="Replace what --out already holds.")]
Json = Annotated[bool, Parameter(help="Print the result as JSON.")]
Server = Annotated[
    str | None, Parameter(help="A preset (see dagreplay presets), a TOML server file, or fixed, random or recorded.")
]
Set = Annotated[list[str] | None, Parameter(name="--set", help="KEY=VALUE over the server's keys, such as replicas=8.")]

NO_TRANSFORM, DEFAULT_READ, DEFAULT_REPLAY = TraceOptions(), ReadOptions(), ReplayOptions()


def keywords(*groups: attrs.AttrsInstance) -> dict[str, Any]:
    return {name: value for group in groups for name, value in attrs.asdict(group).items()}


def pairs(option: str, items: Iterable[str] | None, example: str, separator: str = "=") -> dict[str, str]:
    parsed: dict[str, str] = {}
    for item in items or ():
        key, found, value = item.partition(separator)
        if not (found and key.strip()):
            raise InputError(f"{option} needs {separator!r} between a name and its value, as in {option} {example}.")
        if parsed.setdefault(key.strip(), value.strip()) != value.strip():
            raise InputError(f"{option} gives {key.strip()} twice. Keep one.")
    return parsed


def settings_from(items: list[str] | None) -> dict[str, object]:
    from dagreplay.replay.server_file import parse_value

    return {key: parse_value(value) for key, value in pairs("--set", items, "replicas=8").items()}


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
