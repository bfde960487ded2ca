"""`presets`: the ready-made servers."""

from typing import Any

import msgspec

from dagreplay.support.display import Displayable, Table
from sim.presets import CAVEAT, DEFAULT_PRESET, PRESETS


class Presets(Displayable):
    def to_dict(self) -> dict[str, Any]:
        return {name: msgspec.to_builtins(preset.config) for name, preset in PRESETS.items()}

    def tables(self) -> list[Table]:
        rows = [
            (name, preset.description, f"{preset.config.kv_blocks * preset.config.block_tokens:,}")
            for name, preset in PRESETS.items()
        ]
        notes = [f"The default is {DEFAULT_PRESET}. Each is one replica; change any key with --set.", CAVEAT]
        return [Table(header=("preset", "deployment", "KV tokens"), rows=rows, notes=notes)]


def presets() -> Presets:
    """The ready-made servers that `server` accepts by name."""
    return Presets()
