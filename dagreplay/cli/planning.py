"""Commands that ask what if."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

import dagreplay
from dagreplay.cli import shared
from dagreplay.cli.shared import Json, Overwrite, keywords, pairs, settings_from, show
from dagreplay.planning.point import Targets
from dagreplay.replay.server_file import parse_value

_NO_TARGETS = Targets()


def sweep(
    traces: shared.Traces,
    /,
    *,
    vary: list[str] | None = None,
    find: Literal["lanes", "replicas"] | None = None,
    out: Path | None = None,
    server: shared.Server = None,
    settings: shared.Set = None,
    replay: shared.Replay = shared.DEFAULT_REPLAY,
    jobs: int | None = None,
    ray: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
    targets: Annotated[Targets, Parameter(name="*", group=Group.create_ordered("Targets"))] = _NO_TARGETS,
    transform: shared.Transform = shared.NO_TRANSFORM,
    read: shared.Read = shared.DEFAULT_READ,
) -> int:
    """Simulate a grid of scenarios.

    Parameters
    ----------
    vary
        KEY=A,B,... where KEY is lanes, time_scale or a server key. Repeat it for a grid.
    find
        Search for the most lanes, or the fewest replicas, that meet the targets.
    out
        The folder to write, or to resume. By default, a new one under runs/.
    jobs
        How many cores to use. By default, all.
    ray
        The address of a Ray cluster to spread the points over.
    """
    axes = {
        key: [parse_value(value) for value in values.split(",")]
        for key, values in pairs("--vary", vary, "lanes=8,16").items()
    }
    options: dict[str, Any] = keywords(replay, targets, transform, read) | {
        "server": server,
        "settings": settings_from(settings),
    }
    return show(
        lambda: dagreplay.sweep(traces, out, vary=axes, find=find, jobs=jobs, ray=ray, overwrite=overwrite, **options),
        json=json,
    )


def calibrate(
    folder: Annotated[Path, Parameter(name="DIR", help="The run to fit to.")],
    /,
    *,
    server: Annotated[str | None, Parameter(help="The base: a preset or a TOML file with the server's limits.")] = None,
    settings: shared.Set = None,
    out: Annotated[Path | None, Parameter(help="The server file to write.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> int:
    changes = settings_from(settings)
    return show(
        lambda: dagreplay.calibrate(folder, out, server=server, settings=changes, overwrite=overwrite), json=json
    )
