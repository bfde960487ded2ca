"""How long steps take. Durations are whole femtoseconds, so that a sum of steps is exact."""

from bisect import bisect_left
from math import isqrt

from sim.config import Speculation, Step

FS_PER_NS = 1_000_000
PER_MILLE = 1000
_FS_PER_MS = 10**12


class Work:
    """What one step computes."""

    __slots__ = (
        "attention",
        "attention_growth",
        "context",
        "context_growth",
        "decoding",
        "drafting",
        "later_pairs",
        "prompt_tokens",
        "tokens",
    )

    def __init__(self) -> None:
        self.tokens = self.prompt_tokens = 0
        self.attention = 0
        """The sum, over prompt chunks, of the chunk times the tokens up to its end."""
        self.later_pairs = 0
        """The part of `attention` in which a token is paired with a later one of its chunk."""
        self.decoding = 0
        """The requests that emit a token without computing a prompt token."""
        self.context = 0
        """Their total length."""
        self.attention_growth = self.context_growth = 0
        """By how much each grows from one step to the next, while the batch stays the same."""
        self.drafting: tuple[int, int] | None = None
        """With speculation: thousandths of a token to add to `context` and to its growth.

        Costing lengths at the mean rate, unrounded, keeps step times an arithmetic series.
        """


class StepCosts:
    def __init__(self, step: Step, speculation: Speculation) -> None:
        self._draft_fs = _fs(speculation.draft_ms) * speculation.draft_tokens
        self._base_fs, self._prefill_fs, self._decode_fs = map(_fs, (step.base_ms, step.prefill_ms, step.decode_ms))
        self._attention_fs, self._context_fs = _fs(step.attention_ms), _fs(step.context_ms)
        self._token_fs, self._sequence_fs = _fs(step.token_ms), _fs(step.sequence_ms)
        self._floor_fs, self._short_tokens = _fs(step.prefill_floor_ms), step.short_prompt_tokens
        self._curve_tokens = [0, *(tokens for tokens, _ in step.token_curve)]
        self._curve_fs = [0, *(_fs(ms) for _, ms in step.token_curve)]
        self._by_tokens_fs: dict[int, int] = {}

    def piece(self, work: Work, steps: int) -> tuple[int, int, int]:
        """This step's duration, how much each repeat adds to that, and for how many of the `steps` that holds."""
        first_fs = self._by_tokens_fs.get(work.tokens) or self._tokens_fs(work.tokens)
        growth_fs = 0
        if work.prompt_tokens:
            attention_fs, attention = self._attention_fs, work.attention
            if work.prompt_tokens < self._short_tokens:
                attention_fs, attention = self._context_fs, attention - work.later_pairs
            first_fs += self._prefill_fs + attention_fs * attention
            growth_fs = attention_fs * work.attention_growth
        if work.decoding:
            first_fs += self._decode_fs + self._sequence_fs * work.decoding + self._context_fs * work.context
            growth_fs += self._context_fs * work.context_growth
            if work.drafting:
                first_fs += self._draft_fs + self._context_fs * work.drafting[0] // PER_MILLE
                growth_fs += self._context_fs * work.drafting[1] // PER_MILLE
        if first_fs < self._floor_fs and work.prompt_tokens:
            at_floor = 1 + (self._floor_fs - first_fs) // growth_fs if growth_fs else steps
            return self._floor_fs, 0, min(steps, at_floor)
        return first_fs, growth_fs, steps

    def _tokens_fs(self, tokens: int) -> int:
        """Past its last point, the curve goes straight on."""
        duration_fs = self._base_fs + self._token_fs * tokens
        if upper := min(bisect_left(self._curve_tokens, tokens), len(self._curve_tokens) - 1):
            low_tokens, high_tokens = self._curve_tokens[upper - 1 : upper + 1]
            low_fs, high_fs = self._curve_fs[upper - 1 : upper + 1]
            duration_fs += low_fs + (high_fs - low_fs) * (tokens - low_tokens) // (high_tokens - low_tokens)
        self._by_tokens_fs[tokens] = duration_fs
        return duration_fs


def _fs(milliseconds: float) -> int:
    return round(milliseconds * _FS_PER_MS)


def steps_within(first_fs: int, growth_fs: int, span_fs: int) -> int:
    """How many steps fit whole in a span, if the first takes some time and each is `growth_fs` longer."""
    if not growth_fs:
        return span_fs // first_fs
    linear = 2 * first_fs - growth_fs
    return (isqrt(linear * linear + 8 * growth_fs * span_fs) - linear) // (2 * growth_fs)
