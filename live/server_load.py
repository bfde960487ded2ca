"""A server's load, read from its /metrics page: vLLM's, SGLang's, a Dynamo frontend's or llama.cpp's."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import attrs
from msgspec import Struct

from live.server_pages import samples_in


class LoadSample(Struct, gc=False):
    """One line of scraped.jsonl. What the server does not give is null."""

    perf_ns: int
    page: int
    """The index of the page that was read."""
    engine: int
    """Its rank, on a page that has several."""
    running: float | None = None
    waiting: float | None = None
    kv_used: float | None = None
    """As a share of the KV cache."""
    # These three count up from the server's start.
    prompt_tokens: float | None = None
    hit_tokens: float | None = None
    preemptions: float | None = None


_Figures = dict[str, float]


@attrs.frozen
class _Series:
    figure: str
    combine: Callable[[Sequence[float]], float] = sum
    """How an engine's several series of one name, as for two models, make one figure."""


def _finish_dynamo(figures: _Figures) -> None:
    """A frontend sees no batch. To it a request waits until its first token, and runs from then on."""
    if "running" in figures:
        figures["running"] = max(0, figures["running"] - figures.get("waiting", 0))
    blocks, held = figures.pop("blocks", 0), figures.pop("held_blocks", None)
    if blocks and held is not None:
        figures["kv_used"] = held / blocks


@attrs.frozen
class _Dialect:
    series: Mapping[str, _Series]
    rank_label: str = ""
    finish: Callable[[_Figures], None] = lambda _: None


# The engines come first, since a Dynamo worker passes their series on beside its own.
_DIALECTS = (
    _Dialect(
        {
            "vllm:num_requests_running": _Series("running"),
            "vllm:num_requests_waiting": _Series("waiting"),
            "vllm:kv_cache_usage_perc": _Series("kv_used", max),
            "vllm:gpu_cache_usage_perc": _Series("kv_used", max),
            "vllm:prefix_cache_queries_total": _Series("prompt_tokens"),
            "vllm:prefix_cache_hits_total": _Series("hit_tokens"),
            "vllm:num_preemptions_total": _Series("preemptions"),
        },
        "engine",
    ),
    # Each tensor-parallel rank of a scheduler may repeat its figures, so those are not added up.
    _Dialect(
        {
            "sglang:num_running_reqs": _Series("running", max),
            "sglang:num_queue_reqs": _Series("waiting", max),
            "sglang:token_usage": _Series("kv_used", max),
            "sglang:prompt_tokens_total": _Series("prompt_tokens"),
            "sglang:cached_tokens_total": _Series("hit_tokens"),
            "sglang:num_retracted_requests_total": _Series("preemptions", max),
        },
        "dp_rank",
    ),
    _Dialect(
        {
            "dynamo_frontend_inflight_requests": _Series("running"),
            "dynamo_frontend_queued_requests": _Series("waiting"),
            "dynamo_frontend_worker_active_decode_blocks": _Series("held_blocks", fmean),
            "dynamo_frontend_model_total_kv_blocks": _Series("blocks", fmean),
            "dynamo_frontend_input_sequence_tokens_sum": _Series("prompt_tokens"),
            "dynamo_frontend_cached_tokens_sum": _Series("hit_tokens"),
        },
        finish=_finish_dynamo,
    ),
    _Dialect(
        {
            "llamacpp:requests_processing": _Series("running"),
            "llamacpp:requests_deferred": _Series("waiting"),
            "llamacpp:kv_cache_usage_ratio": _Series("kv_used"),
        }
    ),
)
# Some exporters write the colon of a name as an underscore.
_SPELLINGS = {spelt: name for d in _DIALECTS for name in d.series for spelt in (name, name.replace(":", "_"))}


def load_in(text: str | None, page: int, perf_ns: int) -> list[LoadSample]:
    """A sample for each engine. A page of no known server has none."""
    # Most of a page is histograms, and the parser is slow.
    wanted = [line for line in (text or "").split("\n") if line.startswith(tuple(_SPELLINGS))]
    found = {_SPELLINGS[name]: rows for name, rows in samples_in("\n".join(wanted)).items() if name in _SPELLINGS}
    dialect = next((dialect for dialect in _DIALECTS if found.keys() & dialect.series.keys()), None)
    if dialect is None:
        return []
    engines: dict[int, _Figures] = defaultdict(dict)
    for name, series in dialect.series.items():
        values = defaultdict(list)
        for sample in found.get(name, ()):
            rank = sample.labels.get(dialect.rank_label, "")
            if math.isfinite(sample.value):
                values[int(rank) if rank.isdecimal() and len(rank) < 10 else 0].append(sample.value)
        for engine, own in values.items():
            engines[engine][series.figure] = series.combine(own)
    for figures in engines.values():
        dialect.finish(figures)
    return [LoadSample(perf_ns, page, engine, **engines[engine]) for engine in sorted(engines)]
