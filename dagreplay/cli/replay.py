"""Commands that replay a trace on a simulated server."""

from typing import Any

import dagreplay
from dagreplay.cli.flags import with_flags
from dagreplay.cli.shared import TRACE_GROUPS, Json, Out, Overwrite, Traces, show
from dagreplay.runs.targets import Targets
from dagreplay.server_files.loading import ServerOptions
from graphcore.options import ReplayOptions


def demo(*, out: Out = None, overwrite: Overwrite = False, json: Json = False) -> int:
    return show(lambda: dagreplay.demo(out, overwrite=overwrite), json=json)


def presets(*, json: Json = False) -> int:
    return show(dagreplay.presets, json=json)


@with_flags({ServerOptions: "Server", ReplayOptions: "Load", Targets: "Targets", **TRACE_GROUPS})
def simulate(
    traces: Traces, /, *, out: Out = None, overwrite: Overwrite = False, json: Json = False, **options: Any
) -> int:
    return show(lambda: dagreplay.simulate(traces, out, overwrite=overwrite, **options), json=json)
