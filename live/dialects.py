"""How servers differ in what a request must say. Each protocol lists its own dialects."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Dialect:
    name: str
    length_keys: tuple[str, ...]
    """Each is set to the output length."""
    fields: Mapping[str, Any] = attrs.Factory(dict)
    """What keeps the model from stopping early. A dialect without any can only cap the length."""
    takes_stream_options: bool = True


CONTEXT_LIMIT_KEYS = ("max_model_len", "meta.n_ctx", "context_length", "context_window", "max_context_length")
"""Where an entry of /v1/models may give its limit on prompt and output together."""
PROMPT_LIMIT_KEYS = ("max_input_tokens",)
PLACEHOLDER_MODEL = "unknown"
"""What sglang-router lists when it does not know its workers' model."""


def merged_fields(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge, and a null removes its field."""
    merged = dict(fields)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = merged_fields(merged[key], value)
        else:
            merged[key] = value
    return merged
