"""Commands that send requests to real endpoints."""

from typing import Any

import dagreplay
from dagreplay.cli.flags import with_flags
from dagreplay.cli.shared import TRACE_GROUPS, Json, Out, Overwrite, Traces, show
from dagreplay.runs.targets import Targets
from graphcore.options import ReplayOptions
from live.options import LiveOptions


@with_flags({ReplayOptions: "Load", Targets: "Targets", LiveOptions: "Endpoint options", **TRACE_GROUPS})
def run(traces: Traces, /, *, out: Out = None, overwrite: Overwrite = False, json: Json = False, **options: Any) -> int:
    return show(lambda: dagreplay.run(traces, out, overwrite=overwrite, **options), json=json)
