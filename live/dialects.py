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


DIALECTS = (
    Dialect("vLLM, SGLang, TensorRT-LLM, llama.cpp", ("max_tokens", "min_tokens"), {"ignore_eos": True}),
    Dialect("Dynamo", ("max_tokens",), {"nvext": {"ignore_eos": True}}),
    Dialect("ignore_eos alone", ("max_tokens",), {"ignore_eos": True}),
    # These two can only cap the length.
    Dialect("Ollama, older OpenAI models", ("max_tokens",)),
    Dialect("OpenAI", ("max_completion_tokens",)),
)

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}

CONTEXT_LIMIT_KEYS = (("max_model_len",), ("meta", "n_ctx"), ("context_length",), ("context_window",))
"""Where an entry of /v1/models may give its context limit."""

RESERVED_KEYS = frozenset({"model", "messages", "prompt", "stream"}).union(*(d.length_keys for d in DIALECTS))
"""The trace decides these, so --extra-body may not."""
