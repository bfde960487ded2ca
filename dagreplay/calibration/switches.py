"""The keys that the base file leaves open: what to start from, and what else to try."""

from collections.abc import Collection, Sequence
from itertools import product

import msgspec
import numpy as np

from dagreplay.calibration.observed import Observed
from dagreplay.runs.load_range import most_at_once
from graphcore.errors import InputError
from graphcore.oversize import find_oversize
from graphcore.wording import option
from sim.config import ROUTER_NAMES, Basis, Batching, Deployment, Step
from sim.presets import DEFAULT_PRESET, PRESETS

Switch = dict[str, object]

SWITCH_KEYS = ("async_scheduling", "scheduler", "router", "block_tokens", "max_sequences", "max_batched_tokens")
_USUAL_BLOCK_TOKENS = 16
_OTHER_BATCHED_TOKENS = 2048
_SURE_FROM_VALUES = 8


def starting_server(base: Batching, named: Collection[str], runs: Sequence[Observed]) -> Batching:
    """The base, with each open key at its likeliest value. It refuses a base that cannot have served the runs."""
    likeliest: Switch = {
        "async_scheduling": True,
        "replicas": max(base.replicas, *(run.seen_replicas for run in runs)),
        "block_tokens": _seen_block_tokens(runs) or _USUAL_BLOCK_TOKENS,
    }
    server = msgspec.structs.replace(base, **{key: value for key, value in likeliest.items() if key not in named})
    # An estimate's error does not hold for fitted times, and a preset need not be the deployment that ran.
    deployment = base.deployment if any(key.startswith("deployment.") for key in named) else Deployment()
    server = msgspec.structs.replace(server, deployment=deployment, basis=Basis())
    if not any(key.startswith("step.") for key in named) and base.step == PRESETS[DEFAULT_PRESET].config.step:
        server = msgspec.structs.replace(server, step=Step())  # Its curve would draw the fit to one model's shape.
    if "kv_blocks" not in named:
        server = msgspec.structs.replace(server, kv_blocks=base.kv_blocks * base.block_tokens // server.block_tokens)
    if "max_sequences" not in named:
        server = msgspec.structs.replace(server, max_sequences=max(base.max_sequences, _most_decoding(runs, server)))
    for run in runs:
        if run.seen_replicas > server.replicas:
            raise InputError(
                f"{run.name} used {run.seen_replicas} replicas or URLs, but the base has {server.replicas}. "
                f"Use {option('settings')} to give replicas={run.seen_replicas}."
            )
        if oversize := find_oversize(run.graph, server.largest_request_tokens):
            raise InputError(
                f"The base is smaller than the server that ran. {oversize.cause} Raise context_tokens or kv_blocks."
            )
    return server


def switches_to_try(server: Batching, named: Collection[str], runs: Sequence[Observed]) -> list[Switch]:
    """Each value that an open key could have. The server's own is among them, so that a change can be taken back."""
    most_decoding = _most_decoding(runs, server)
    some_waited = most_decoding * server.replicas < max(most_at_once(r.times.start_ms, r.times.end_ms) for r in runs)
    others: dict[str, Sequence[object]] = {
        "router": ROUTER_NAMES if server.replicas > 1 else (),
        "max_sequences": [most_decoding] * some_waited,
        "max_batched_tokens": [_OTHER_BATCHED_TOKENS],
        "scheduler": ["prefill-first"],
        "async_scheduling": [False],
    }
    values = {key: dict.fromkeys([getattr(server, key), *(() if key in named else others[key])]) for key in others}
    # Both of these shorten the wait for a first token, so either could stand in for the other. They change together.
    groups = (("router",), ("max_sequences",), ("max_batched_tokens",), ("scheduler", "async_scheduling"))
    return [
        dict(zip(keys, chosen, strict=True)) for keys in groups for chosen in product(*(values[key] for key in keys))
    ]


def _seen_block_tokens(runs: Sequence[Observed]) -> int | None:
    """A server reports hits in whole blocks."""
    cached = np.unique(np.concatenate([run.times.cached_tokens for run in runs]))
    cached = cached[cached > 0].astype(np.int64)
    return int(np.gcd.reduce(cached)) if len(cached) >= _SURE_FROM_VALUES else None


def _most_decoding(runs: Sequence[Observed], server: Batching) -> int:
    most = max(most_at_once(run.times.first_ms, run.times.last_ms) for run in runs)
    return max(1, -(-most // server.replicas))
