"""Commands that listen for HTTP."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import dagreplay
from dagreplay.cli.flags import with_flags
from dagreplay.server_files.loading import ServerOptions
from dagreplay.serving.playback import PlaybackOptions

BindAddress = Annotated[str, Parameter(help="The address to bind.")]
Port = Annotated[int, Parameter(help="0 picks a free one. The URL is the first line of standard output.")]
_announce = partial(print, flush=True)


@with_flags({ServerOptions: "Server", PlaybackOptions: "Playback"})
def serve(*, host: BindAddress = "127.0.0.1", port: Port = 8000, **options: Any) -> None:
    dagreplay.serve(host=host, port=port, **options).wait(_announce)


def record(
    *,
    upstream: Annotated[str, Parameter(help="The real endpoint, with or without /v1.")],
    journal: Annotated[Path, Parameter(help="The journal to create or append to.")],
    host: BindAddress = "127.0.0.1",
    port: Port = 8100,
    insecure: Annotated[bool, Parameter(help="Do not check the upstream's TLS certificate.")] = False,
) -> None:
    dagreplay.record(upstream, journal, host=host, port=port, insecure=insecure).wait(_announce)
