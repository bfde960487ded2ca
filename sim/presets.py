"""Ready-made deployments, each of one replica."""

import attrs

from sim.config import Batching, Step

CAVEAT = "Presets are fits to aisimulate's estimates (3-6% mean error, 11-22% at worst), not GPU measurements."
DEFAULT_PRESET = "qwen3-32b-2xh200"


@attrs.frozen
class Preset:
    description: str
    config: Batching


def _preset(description: str, kv_tokens: int, kv_bytes_per_token: int, step: Step) -> Preset:
    blocks = kv_tokens // Batching().block_tokens
    return Preset(description, Batching(kv_blocks=blocks, kv_bytes_per_token=kv_bytes_per_token, step=step))


PRESETS = {
    "llama-3.1-8b-h100": _preset(
        "Llama-3.1-8B on 1 H100",
        432_960,
        131_072,
        Step(base_ms=6.192, token_ms=0.01422, attention_ms=8.063e-7, context_ms=4.468e-5),
    ),
    DEFAULT_PRESET: _preset(
        "Qwen3-32B FP8 on 2 H200",
        1_741_120,
        131_072,
        Step(base_ms=9.691, token_ms=0.02875, attention_ms=1.701e-6, context_ms=2.118e-5),
    ),
    "llama-3.1-70b-4xh200": _preset(
        "Llama-3.1-70B on 4 H200",
        1_173_568,
        327_680,
        Step(base_ms=11.52, token_ms=0.04846, attention_ms=1.027e-6, context_ms=1.829e-5),
    ),
}
