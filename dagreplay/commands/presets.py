"""`presets`: the ready-made servers."""

from typing import Any

import msgspec

from dagreplay.support.display import Displayable, Table
from sim.presets import DEFAULT_PRESET, PRESETS


class Presets(Displayable):
    def to_dict(self) -> dict[str, Any]:
        return {name: msgspec.to_builtins(preset.config) for name, preset in PRESETS.items()}

    def tables(self) -> list[Table]:
        rows = [
            (
                name,
                preset.description,
                f"{preset.config.kv_tokens:,}",
                *(f"{error:.0%}" for error in (preset.config.basis.tpot_error, preset.config.basis.ttft_error)),
            )
            for name, preset in PRESETS.items()
        ]
        notes = [
            f"The default is {DEFAULT_PRESET}. Each is one replica; change any key with --set.",
            "The times are estimates, not GPU measurements. The errors are medians, against tuned servers with "
            "prompts of up to 8,192 tokens. "
            "A preset allows a million tokens of context, whatever its model does.",
            "For any other deployment, use dagreplay estimate.",
        ]
        return [Table(header=("preset", "deployment", "KV tokens", "TPOT error", "TTFT error"), rows=rows, notes=notes)]


def presets() -> Presets:
    """The ready-made servers that `server` accepts by name."""
    return Presets()
