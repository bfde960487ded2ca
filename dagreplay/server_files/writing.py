"""A server as run.json describes it, and as a file."""

from collections.abc import Iterable
from typing import Any

import msgspec

from dagreplay.support.display import printable
from sim.config import Batching, Pool
from sim.presets import PRESETS, deployment_words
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
    for key, value in scenario.functions.items():
        section, _, leaf = key.rpartition(".")
        (keys[section] if section else keys)[leaf] = function(value)
    parts = [
        _origin(config),
        _pool_in_words(config, keys),
    ]
    if config.prefill:
        parts[-1] = f"prefill on {_pool_in_words(config.prefill, keys['prefill'])}; decode on {parts[-1]}"
        parts.append(f"KV transfer at {config.transfer.gb_per_s:g} GB/s")
    if config.speculation.draft_tokens:
        parts.append(f"{config.speculation.tokens_per_step:.3g} tokens a step by speculation")
    return {"description": ", ".join(parts), **keys}


def _pool_in_words(pool: Pool, keys: dict[str, Any]) -> str:
    parts = [
        f"{pool.replicas} x {pool.kv_tokens:,} KV tokens",
        *([f"{pool.host_blocks * pool.block_tokens:,} on the host"] if pool.host_blocks else []),
        *([f"router {keys['router']}"] if pool.replicas > 1 else []),
        *([f"queue {keys['queue']}"] if keys["queue"] != "first-come" else []),
    ]
    return ", ".join(parts)


def _origin(config: Batching) -> str:
    """A preset whose times were changed is no longer that deployment, and its error is no longer known."""
    for name, preset in PRESETS.items():
        if preset.config.step == config.step:
            return f"{name} (estimated step times)"
        if (preset.config.deployment, preset.config.basis) == (config.deployment, config.basis):
            return "the batching model"
    if not config.deployment.model:
        return "the batching model"
    return deployment_words(config.deployment) + " (estimated step times)" * (config.basis.tpot_error is not None)


def to_toml(config: Batching, comments: Iterable[str] = ()) -> str:
    import tomlkit  # Most commands only describe a server.

    heading = "".join(f"# {line}\n" for comment in comments for line in printable(comment).split("\n"))
    return heading + tomlkit.dumps(_without_nulls(msgspec.to_builtins(config)))


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null, so a key without a value is left out."""
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}
