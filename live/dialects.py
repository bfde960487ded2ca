"""How servers differ in what a request must say. Pre-flight tries the dialects in order."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Dialect:
    name: str
    length_keys: tuple[str, ...]
    """Each is set to the output length."""
    fields: Mapping[str, Any] = attrs.Factory(dict)
    takes_stream_options: bool = True


DIALECTS = (
    Dialect("vLLM, SGLang, TensorRT-LLM, llama.cpp", ("max_tokens", "min_tokens"), {"ignore_eos": True}),
    Dialect("Dynamo", ("max_tokens",), {"nvext": {"ignore_eos": True}}),
    Dialect("ignore_eos alone", ("max_tokens",), {"ignore_eos": True}),
    # These two can only cap the length.
    Dialect("Ollama, older OpenAI models", ("max_tokens",)),
    Dialect("OpenAI", ("max_completion_tokens",)),
)

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}

CONTEXT_LIMIT_KEYS = ("max_model_len", "meta.n_ctx", "context_length", "context_window", "max_context_length")
"""Where an entry of /v1/models may give its limit on prompt and output together."""
PROMPT_LIMIT_KEYS = ("max_input_tokens",)
PLACEHOLDER_MODEL = "unknown"
"""What sglang-router lists when it does not know its workers' model."""

RESERVED_KEYS = frozenset({"model", "messages", "prompt", "stream"}).union(*(d.length_keys for d in DIALECTS))
"""The trace decides these, so --extra-body may not."""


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
