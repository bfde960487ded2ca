"""Commands that read a recording's text."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import dagreplay
from dagreplay.cli import shared
from dagreplay.cli.shared import Json


def show(
    journal: Annotated[Path, Parameter(help="A journal or a branch log.")],
    id: Annotated[
        str | None, Parameter(help="A call, or the number that its id ends in; or a play or a session.")
    ] = None,
    /,
    *,
    json: Json = False,
) -> int:
    return shared.show(lambda: dagreplay.show(journal, id), json=json)
