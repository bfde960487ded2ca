"""How long steps take. Durations are whole femtoseconds, so that a sum of steps is exact."""

from math import isqrt

from sim.config import Batching

FS_PER_NS = 1_000_000
_FS_PER_MS = 10**12


class StepCosts:
    def __init__(self, config: Batching) -> None:
        step = config.step
        self.base_fs = round(step.base_ms * _FS_PER_MS)
        self.prefill_fs = round(step.prefill_ms * _FS_PER_MS)
        self.decode_fs = round(step.decode_ms * _FS_PER_MS)
        self.token_fs = round(step.token_ms * _FS_PER_MS)
        self.attention_fs = round(step.attention_ms * _FS_PER_MS)
        self.context_fs = round(step.context_ms * _FS_PER_MS)
        # A gigabyte a second is a byte a nanosecond.
        block_bytes = config.block_tokens * config.kv_bytes_per_token
        self.restore_block_fs = round(block_bytes * FS_PER_NS / config.host_gb_per_s)


def steps_within(first_fs: int, growth_fs: int, span_fs: int) -> int:
    """How many steps fit whole in a span, if the first takes some time and each is `growth_fs` longer."""
    if not growth_fs:
        return span_fs // first_fs
    linear = 2 * first_fs - growth_fs
    return (isqrt(linear * linear + 8 * growth_fs * span_fs) - linear) // (2 * growth_fs)
