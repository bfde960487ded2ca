"""The command that invents a trace."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import dagreplay
from dagreplay.cli.flags import with_flags
from dagreplay.cli.shared import Json, Overwrite, show_path
from dagreplay.traces.generating.distribution import FORMS
from dagreplay.traces.generating.profile import Profile
from dagreplay.traces.reading import ReadOptions

_PROFILE_HELP = (
    "A TOML file with any of the profile's options below, as keys such as output_tokens. Flags win over it. "
    f"Lengths, times and turns are distributions, written like {FORMS}."
)


@with_flags({Profile: "Profile", ReadOptions: "Reading the trace of --like"})
def generate(
    profile: Annotated[Path | None, Parameter(help=_PROFILE_HELP)] = None,
    /,
    *,
    out: Annotated[
        Path, Parameter(help="The file to write: the profile if it ends in .toml, else the trace; .gz is gzipped.")
    ],
    like: Annotated[
        list[str] | None,
        Parameter(help="Fit the profile to these files or folders.", consume_multiple=True),
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> None:
    dagreplay.generate(profile, like=like, out=out, overwrite=overwrite, **options)
    show_path(out, json=json)
