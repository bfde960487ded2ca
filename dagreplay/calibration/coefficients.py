"""The numbers that a fit adjusts, as one vector, and how much of each a step uses."""

import msgspec
import numpy as np

from dagreplay.runs.request_metrics import Floats
from sim.config import Batching

CURVE_TOKENS = np.array([0, 2, 8, 32, 128, 512, 2048, 8192])
"""A token has a cost of its own between each two of these. The last one goes on for ever."""
STEP_KEYS = ("base_ms", "prefill_ms", "decode_ms", "sequence_ms", "attention_ms", "context_ms", "prefill_floor_ms")
FRONTEND_KEYS = ("frontend_ms", "frontend_token_ms")
NAMES = (*STEP_KEYS, *["token_ms"] * (len(CURVE_TOKENS) - 1), *FRONTEND_KEYS)
SLOPES = slice(len(STEP_KEYS), -len(FRONTEND_KEYS))
FLOOR, PREFILL = NAMES.index("prefill_floor_ms"), NAMES.index("prefill_ms")
SEQUENCE, ATTENTION, CONTEXT = map(NAMES.index, ("sequence_ms", "attention_ms", "context_ms"))
FRONTEND = slice(-len(FRONTEND_KEYS), None)
_STRAIGHT_WITHIN = 0.005


def _tokens_in_each_piece(tokens: Floats) -> Floats:
    widths = np.append(np.diff(CURVE_TOKENS)[:-1], np.inf)
    return np.asarray(np.clip(tokens[:, None] - CURVE_TOKENS[:-1], 0, widths))


def step_amounts(vector: Floats, work: Floats) -> Floats:
    """A row for each step. Times the vector, it gives that step's milliseconds."""
    tokens, prompt_tokens, decoding, attention, context = work.T
    own = [np.ones_like(tokens), prompt_tokens > 0, decoding > 0, decoding, attention, context, np.zeros_like(tokens)]
    amounts = np.column_stack([*own, _tokens_in_each_piece(tokens), np.zeros((len(tokens), len(FRONTEND_KEYS)))])
    amounts[(prompt_tokens > 0) & (amounts @ vector < vector[FLOOR])] = np.eye(len(NAMES))[FLOOR]
    return amounts


def vector_of(config: Batching) -> Floats:
    step = config.step
    points = np.array([(0, 0), *step.token_curve], float)
    last_slope = np.divide(*np.diff(points[-2:], axis=0)[0][::-1]) if step.token_curve else 0
    curve_ms = np.interp(CURVE_TOKENS, *points.T) + last_slope * np.maximum(0, CURVE_TOKENS - points[-1, 0])
    slopes = step.token_ms + np.diff(curve_ms) / np.diff(CURVE_TOKENS)
    return np.array([*(getattr(step, key) for key in STEP_KEYS), *slopes, config.frontend_ms, config.frontend_token_ms])


def with_vector(config: Batching, vector: Floats) -> Batching:
    """`token_ms` is the least cost of a token, and the curve holds the rest, if it makes any difference."""
    rounded = dict(zip(NAMES, map(_rounded, vector), strict=True))
    token_ms = _rounded(vector[SLOPES].min())
    extra_ms = np.cumsum(np.maximum(0, vector[SLOPES] - token_ms) * np.diff(CURVE_TOKENS))
    straight = all(extra_ms <= _STRAIGHT_WITHIN * (vector[0] + token_ms * CURVE_TOKENS[1:]))
    curve = () if straight else tuple(zip(CURVE_TOKENS[1:].tolist(), map(_rounded, extra_ms), strict=True))
    times = {key: rounded[key] for key in STEP_KEYS}
    step = msgspec.structs.replace(config.step, **times, token_ms=token_ms, token_curve=curve)
    return msgspec.structs.replace(config, step=step, **{key: rounded[key] for key in FRONTEND_KEYS})


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
