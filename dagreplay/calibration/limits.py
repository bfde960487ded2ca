"""The keys of a server file that a running server tells about itself."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
from prometheus_client.samples import Sample

from live.address import Address
from live.connections import Evidence
from live.options import LiveOptions
from live.server_pages import page_url, read_page, samples_in
from live.transport import open_connections

Limits = dict[str, int | str]
Samples = Mapping[str, Sequence[Sample]]

_DYNAMO_GAUGES = {
    "context_tokens": "dynamo_frontend_model_context_length",
    "block_tokens": "dynamo_frontend_model_kv_cache_block_size",
    "kv_blocks": "dynamo_frontend_model_total_kv_blocks",
    "max_sequences": "dynamo_frontend_model_max_num_seqs",
    "max_batched_tokens": "dynamo_frontend_model_max_num_batched_tokens",
}
_LLAMA_BLOCK_TOKENS = 16  # llama.cpp has no blocks. Small ones come close.


async def read_limits(options: LiveOptions) -> Limits:
    """Several URLs are taken for replicas of the first."""
    address = Address.parse(options.urls[0])
    async with open_connections(address, options, Evidence()) as connections:
        limits = limits_in_metrics(await read_page(connections, page_url(address, "/metrics")))
        limits = limits or _llama_cpp(await read_page(connections, page_url(address, "/props")))
    if len(options.urls) > 1:
        limits |= {"replicas": len(options.urls) * int(limits.get("replicas", 1)), "router": "session"}
    return limits


def limits_in_metrics(page: str | None) -> Limits:
    samples = samples_in(page)
    return _vllm(samples) or _sglang(samples) or _gauges(samples, _DYNAMO_GAUGES)


def _gauges(samples: Samples, names: Mapping[str, str]) -> Limits:
    """A gauge with different values, as for two models, says nothing of the one that is measured."""
    values = {key: {sample.value for sample in samples.get(name, ())} for key, name in names.items()}
    return {key: int(min(found)) for key, found in values.items() if len(found) == 1 and 1 <= min(found) < 1e12}


def _vllm(samples: Samples) -> Limits:
    engines = samples.get("vllm:cache_config_info", ())
    with suppress(LookupError, ValueError):
        labels = engines[0].labels
        kv_blocks = int(labels["num_gpu_blocks"]) - 1  # vLLM keeps one back.
        sizes: Limits = {"block_tokens": int(labels["block_size"]), "kv_blocks": kv_blocks}
        return sizes | ({"replicas": len(engines)} if len(engines) > 1 else {})
    return {}


def _sglang(samples: Samples) -> Limits:
    names = {"kv": "sglang:max_total_num_tokens", "page": "sglang:page_size", "context": "sglang:context_len"}
    found = {key: int(value) for key, value in _gauges(samples, names).items()}
    if "kv" not in found:
        return {}
    block_tokens = found.get("page", 1)
    limits: Limits = {"block_tokens": block_tokens, "kv_blocks": found["kv"] // block_tokens}
    ranks = {sample.labels.get("dp_rank") for sample in samples[names["kv"]]}
    limits |= {"replicas": len(ranks)} if len(ranks) > 1 else {}
    return limits | ({"context_tokens": found["context"]} if "context" in found else {})


def _llama_cpp(page: str | None) -> Limits:
    with suppress(ValueError, LookupError, TypeError):
        properties = msgspec.json.decode(page or "")
        slots, slot_tokens = int(properties["total_slots"]), int(properties["default_generation_settings"]["n_ctx"])
        if slots > 0 and slot_tokens >= _LLAMA_BLOCK_TOKENS:
            sizes: Limits = {
                "block_tokens": _LLAMA_BLOCK_TOKENS,
                "kv_blocks": slots * slot_tokens // _LLAMA_BLOCK_TOKENS,
            }
            # It plans each step only when the one before has ended.
            return sizes | {"max_sequences": slots, "context_tokens": slot_tokens, "async_scheduling": False}
    return {}
