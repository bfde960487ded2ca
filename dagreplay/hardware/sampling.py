"""Fits the simulator's step costs to the library's times for a grid of steps."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dagreplay.hardware.library import Kernels
from sim.config import Step

Floats = NDArray[np.float64]

CURVE_TOKENS = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192])
"""A token has a cost of its own between each two of these. The last one goes on for ever."""
PLAIN_COSTS = ("base_ms", "prefill_ms", "sequence_ms", "attention_ms", "context_ms")
"""A vector of costs has these, then the cost of a token in each piece of the curve."""

_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_CONTEXTS = (1024, 4096, 8192, 32_768, 98_304)
_CHUNKS = (128, 512, 1024, 2048, 4096, 8192)
_CACHED = (0, 8192, 32_768, 98_304)


def step_amounts(tokens: Floats, prompt_tokens: Floats, decoding: Floats, attention: Floats, context: Floats) -> Floats:
    """A row for each step. Times a vector of costs, it gives that step's milliseconds."""
    widths = np.append(np.diff(CURVE_TOKENS)[:-1], np.inf)
    in_each_piece = np.clip(tokens[:, None] - CURVE_TOKENS[:-1], 0, widths)
    return np.column_stack([np.ones_like(tokens), prompt_tokens > 0, decoding, attention, context, in_each_piece])


def sampled_costs(kernels: Kernels, kv_tokens: int, context_tokens: int) -> Floats:
    """The costs with the least relative error over the steps that this server could run."""
    from scipy.optimize import nnls

    *work, milliseconds = np.array(list(_samples(kernels, kv_tokens, context_tokens)), float).T
    relative = step_amounts(*work) / milliseconds[:, None]
    scales = np.linalg.norm(relative, axis=0)
    return np.asarray(nnls(relative / scales, np.ones(len(relative)), maxiter=1000)[0] / scales)


def _samples(kernels: Kernels, kv_tokens: int, context_tokens: int) -> Iterator[tuple[float, ...]]:
    for context in _CONTEXTS:
        least_ms = np.inf
        for batch in reversed(_BATCHES):
            if context == _CONTEXTS[0] or (batch * context <= kv_tokens and context <= context_tokens):
                # Some small kernels were timed slower than larger ones, which an engine could use by padding.
                least_ms = min(least_ms, kernels.decode_ms(batch, context))
                yield batch, 0, batch, 0, batch * context, least_ms
    for chunk in _CHUNKS:
        for cached in _CACHED:
            if not cached or cached + chunk <= min(kv_tokens, context_tokens):
                # A token attends to half of its own chunk, though the simulator counts all of it. Counting all here
                # would bend the curve down to make up for that, and a step of many short prompts would be too cheap.
                yield chunk, chunk, 0, chunk * (cached + chunk / 2), 0, kernels.prefill_ms(chunk, cached)


def step_of(costs: Floats) -> Step:
    plain, slopes = np.split(costs, [len(PLAIN_COSTS)])
    curve_ms = np.cumsum([0, *(slopes * np.diff(CURVE_TOKENS))])
    curve = tuple(zip(CURVE_TOKENS.tolist(), map(_rounded, curve_ms), strict=True))
    return replace(Step(token_curve=curve), **dict(zip(PLAIN_COSTS, map(_rounded, plain), strict=True)))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
