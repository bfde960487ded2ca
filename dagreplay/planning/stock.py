"""From the user's model and GPUs to the layouts that could serve their trace."""

from collections.abc import Mapping, Sequence

import attrs
from msgspec.structs import replace

from dagreplay.hardware.catalogue import find_gpu
from dagreplay.hardware.estimator import estimate_server, feasible_layouts
from dagreplay.hardware.layouts import Layout
from dagreplay.planning.designs import Fleet
from dagreplay.planning.options import ONLY_GPU, Offer
from dagreplay.traces.trace import Trace
from graphcore.errors import InputError
from graphcore.graph import total_tokens
from graphcore.oversize import find_oversize
from graphcore.transforms import TraceOptions
from graphcore.wording import counted, option
from sim.config import Batching


@attrs.frozen
class Stock:
    fleet: Fleet
    unusable: dict[str, str]
    """For each type of GPU that has no layout, why."""
    ruled_out: list[str]


def prices_of(offer: Offer, gpus: Sequence[str]) -> dict[str, float]:
    """For all of the types or for none, since a part could not be ranked."""
    given = offer.gpu_price
    if ONLY_GPU in given and len(gpus) == len(given) == 1:
        return {gpus[0]: given[ONLY_GPU]}
    example = option("gpu_price", ",".join(f"{gpu}=PRICE" for gpu in gpus))
    if ONLY_GPU in given:
        raise InputError(f"Say which GPU each price is for, as in {example}.")
    prices = {find_gpu(name).name: price for name, price in given.items()}
    if prices and (lacking := [gpu for gpu in gpus if gpu not in prices]):
        raise InputError(f"There is no price for {', '.join(lacking)}. Give one for each type, as in {example}.")
    return {gpu: prices[gpu] for gpu in gpus if prices}


def within_context(trace: Trace, context_tokens: int) -> tuple[Trace, list[str]]:
    """The part of the trace that the model can serve, and what the plan must say about the rest."""
    if not (oversize := find_oversize(trace.graph, context_tokens)):
        given = trace.options()["max_context"]
        return trace, [f"The load is what {option('max_context', given)} leaves of the trace."] if given else []
    cut = trace.after(TraceOptions(max_context=context_tokens))
    before, after = len(trace.graph.requests), len(cut.graph.requests)
    return cut, [
        f"ONLY {after:,} OF THE TRACE'S {before:,} REQUESTS ARE PLANNED FOR. {oversize.cause} "
        f"Each play ends where it outgrows the context, as with {option('max_context', context_tokens)}. "
        f"To plan for all of it, choose a model with a longer context, or extend this one's and give "
        f"{option('context_tokens')}."
    ]


def stock_for(offer: Offer, gpus: Sequence[str], trace: Trace, context_tokens: int, max_gpus: int | None) -> Stock:
    needed_tokens = max(map(total_tokens, trace.graph.requests))
    copies: dict[str, Mapping[str, Batching]] = {}
    unfit, unusable, ruled_out = {}, {}, []
    for gpu in gpus:
        hardware = offer.on(gpu)
        try:
            # With no layout, the estimate's refusal has the cause and the nearest choices.
            layouts: Sequence[Layout | None] = [*feasible_layouts(hardware)] or [None]
            fitting = {str(layout): estimate_server(hardware, layout) for layout in layouts}
        except InputError as refusal:
            unfit[gpu] = str(refusal)
            continue
        allowed = {name: copy for name, copy in fitting.items() if not max_gpus or (copy.pool_gpus or 0) <= max_gpus}
        roomy = {name: copy for name, copy in allowed.items() if copy.kv_tokens >= needed_tokens}
        if roomy:
            copies[gpu] = {name: replace(copy, context_tokens=context_tokens) for name, copy in roomy.items()}
            ruled_out += [
                f"{gpu}, {name}: its KV cache of {copy.kv_tokens:,} tokens cannot hold a request of {needed_tokens:,}."
                for name, copy in allowed.items()
                if name not in roomy
            ]
        elif allowed:
            unusable[gpu] = str(find_oversize(trace.graph, max(copy.kv_tokens for copy in allowed.values())))
        else:
            fewest = min(copy.pool_gpus or 0 for copy in fitting.values())
            unusable[gpu] = f"The model needs {counted(fewest, 'GPU')}, which is over {option('max_gpus', max_gpus)}."
    if len(unfit) == len(gpus):
        raise InputError(*unfit.values())
    return Stock(Fleet(copies), unfit | unusable, ruled_out)
