"""Commands that listen for HTTP."""

from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import dagreplay
from dagreplay.cli import shared

Host = Annotated[str, Parameter(help="The address to bind.")]
Port = Annotated[int, Parameter(help="0 picks a free one. The URL is the first line of standard output.")]
_announce = partial(print, flush=True)


def serve(
    *, server: shared.Server = None, settings: shared.Set = None, host: Host = "127.0.0.1", port: Port = 8000
) -> None:
    dagreplay.serve(server, settings=shared.settings_from(settings), host=host, port=port).wait(_announce)


def record(
    *,
    upstream: Annotated[str, Parameter(help="The real endpoint, with or without /v1.")],
    journal: Annotated[Path, Parameter(help="The journal to create or append to.")],
    host: Host = "127.0.0.1",
    port: Port = 8100,
    insecure: Annotated[bool, Parameter(help="Do not check the upstream's TLS certificate.")] = False,
) -> None:
    dagreplay.record(upstream, journal, host=host, port=port, insecure=insecure).wait(_announce)
