"""`estimate`: a model on a type of GPU, into a server file."""

from pathlib import Path

import attrs
from msgspec.structs import replace

from dagreplay.hardware.catalogue import find_model
from dagreplay.hardware.estimator import estimate_server
from dagreplay.hardware.layouts import layout_of
from dagreplay.hardware.options import Hardware, LayoutOptions
from dagreplay.hardware.result import Estimate
from dagreplay.server_files.writing import to_toml
from dagreplay.support.basics import PathLike
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from dagreplay.traces.detection import require_no_trace
from graphcore.errors import InputError
from graphcore.wording import option
from sim.clock import MAX_REPLICAS


@with_keywords
def estimate(
    out: PathLike | None = None, *, overwrite: bool = False, hardware: Hardware, spread: LayoutOptions
) -> Estimate:
    """Estimate a server's times and limits with no measurement of your own, and write its file to `out`.

    It needs the `hardware` extra. Pass the result's `server` to `simulate`, `sweep` or `calibrate`.
    """
    path = None if out is None else Path(out).expanduser()
    if path:
        model_file = Path(find_model(hardware.model).facts.path, "config.json")
        require_replaceable(path, overwrite=overwrite, inputs=[model_file])
        require_no_trace(path)
    config = estimate_server(hardware, layout_of(spread.tp, spread.ep, spread.dp))
    replicas, dp = spread.replicas or config.replicas, config.deployment.dp
    if replicas % dp or replicas > MAX_REPLICAS:
        groups = f"a multiple of {dp}, since so many share the experts, and " * (dp > 1)
        raise InputError(f"{option('replicas', replicas)} must be {groups}at most {MAX_REPLICAS:,}.")
    result = Estimate(replace(config, replicas=replicas))
    if path:
        with replacing(path) as file:
            file.write(to_toml(result.config, result.comments()).encode())
    return attrs.evolve(result, path=path)
