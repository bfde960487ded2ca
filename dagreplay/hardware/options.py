"""The options of `estimate`."""

import attrs

from graphcore.declaring import declared
from graphcore.errors import require_count
from sim.config import EngineName, KvPrecision, Precision


@attrs.frozen(kw_only=True)
class Hardware:
    """A model, on a type of GPU, under an engine."""

    model: str = declared(
        "A Hugging Face id, its last part, or a folder with a config.json.",
        attrs.NOTHING,
        converter=str,
        example="openai/gpt-oss-120b",
    )
    gpu: str = declared("a100, l40s, h100, h200, rtx-pro-6000, b200, b300, gb200 or gb300.", attrs.NOTHING)
    engine: EngineName = declared("The inference engine.", "vllm")
    precision: Precision | None = declared("Of the weights. By default, the checkpoint's.")
    kv_precision: KvPrecision | None = declared(
        "Of the KV cache. By default, what the public measurements of this deployment used, or else the engine's."
    )


@attrs.frozen(kw_only=True)
class LayoutOptions:
    """How the model is spread over GPUs."""

    tp: int | None = declared(
        "GPUs for each replica. By default, ep, or else the fewest that it fits.", check=require_count
    )
    ep: int | None = declared("Into how many parts the experts are dealt. By default, 1.", check=require_count)
    dp: int | None = declared(
        "Replicas that share one copy of the experts (data-parallel attention). By default, ep over tp.",
        check=require_count,
    )
    replicas: int | None = declared("How many replicas. By default, dp.", check=require_count)
