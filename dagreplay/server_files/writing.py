"""A server as run.json describes it, and as a file."""

from typing import Any

import msgspec
import tomli_w

from sim.config import Batching
from sim.presets import PRESETS
from sim.scenario import Scenario


def describe(scenario: Scenario) -> dict[str, Any]:
    """The scenario for run.json: its keys, and a line for people."""

    def function(value: object) -> str:
        return f"the Python function {getattr(value, '__name__', type(value).__name__)}"

    config = scenario.config
    keys = msgspec.to_builtins(config)
    if scenario.latency:
        return {"description": function(scenario.latency), "model": "custom", "client": keys["client"]}
    if not isinstance(config, Batching):
        return {"description": f"the {keys['model']} model", **keys}
    keys |= {key: function(value) for key, value in scenario.functions.items()}
    preset = next((name for name, preset in PRESETS.items() if preset.config.step == config.step), None)
    parts = [
        f"{preset} (estimated step times)" if preset else "the batching model",
        f"{config.replicas} x {config.kv_blocks * config.block_tokens:,} KV tokens",
        *([f"{config.host_blocks * config.block_tokens:,} on the host"] if config.host_blocks else []),
        *([f"router {keys['router']}"] if config.replicas > 1 else []),
        *([f"queue {keys['queue']}"] if keys["queue"] != "first-come" else []),
    ]
    return {"description": ", ".join(parts), **keys}


def to_toml(config: Batching) -> str:
    return tomli_w.dumps(_without_nulls(msgspec.to_builtins(config)))


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null, so a key without a value is left out."""
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}
