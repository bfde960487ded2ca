"""What the requests that missed their targets were waiting for."""

from collections.abc import Sequence

import numpy as np

from dagreplay.capacity.rows import Bottleneck
from dagreplay.runs.attainment import Overruns
from dagreplay.runs.request_metrics import Floats
from dagreplay.runs.scope import Scope
from dagreplay.runs.tally import Tally
from sim.config import Batching
from sim.server import ReplicaSample

COLUMNS = ("queued_ns", "requeued_ns", "evicted_tokens", "prefill_replica")
"""What it needs of a tally beyond the usual."""
_SHORT_OF_MEMORY_FROM = 0.3
"""The share of computed prompt tokens that had been evicted, or of the samples with a queue and no room."""
_FULL_FROM = 0.8


def bottleneck(
    tally: Tally, over: Overruns, scope: Scope, samples: Sequence[ReplicaSample], config: Batching
) -> tuple[Bottleneck, bool] | tuple[None, None]:
    """The cause of most of the overrun time, and whether one replica had most of it.

    An overrun is put down to prefill if its replica spent at least that long on prompts meanwhile, and otherwise to
    decode. But a replica that was recomputing evicted prompts, or had no room for its queue, lacked KV memory.
    """
    column, late = tally.columns, over.in_scope > 0
    if not late.any():
        return None, None
    blamed: dict[Bottleneck, float] = {"prefill": 0, "decode": 0, "KV memory": 0}
    overrun_ns = np.stack([over.waiting, over.streaming])
    in_scope_ns = overrun_ns * over.in_scope / np.fmax(overrun_ns.sum(axis=0), 1)
    # With pools, the wait for a first token is the prefill replica's, and the stream is the decode replica's.
    computer = np.where(np.isnan(column["prefill_replica"]), column["replica"], column["prefill_replica"])
    places = np.stack([computer, column["replica"]])
    by_replica = np.bincount(places[in_scope_ns > 0].astype(int), in_scope_ns[in_scope_ns > 0])
    for number in np.flatnonzero(by_replica):
        pool, own_ns = config.pools[int(number >= config.replicas)], np.where(places == number, in_scope_ns, 0)
        prompts = np.flatnonzero(tally.was_sent() & (computer == number))
        if _was_short_of_memory(tally, prompts, scope, [s for s in samples if s.replica == number], pool.kv_blocks):
            blamed["KV memory"] += by_replica[number]
            continue
        rows = np.flatnonzero(own_ns.any(axis=0))
        start_ns, first_ns, end_ns = (column[f"{event}_perf_ns"] for event in ("start", "first_token", "end"))
        admitted_ns = (start_ns + column["queued_ns"] - column["requeued_ns"])[prompts]
        marks_ns = np.stack([start_ns[rows], np.fmin(first_ns[rows], end_ns[rows]), end_ns[rows]])
        prefilling_ns = np.diff(_covered_by_ns(marks_ns, admitted_ns, first_ns[prompts]), axis=0)
        by_prompts = prefilling_ns >= overrun_ns[:, rows]
        blamed["prefill"] += own_ns[:, rows][by_prompts].sum()
        blamed["decode"] += own_ns[:, rows][~by_prompts].sum()
    replicas = config.pools[int(by_replica.argmax() >= config.replicas)].replicas
    is_hot = replicas > 1 and by_replica.max() / by_replica.sum() > (1 + 1 / replicas) / 2
    return max(blamed, key=blamed.__getitem__), bool(is_hot)


def _was_short_of_memory(
    tally: Tally, rows: "np.ndarray", scope: Scope, samples: Sequence[ReplicaSample], kv_blocks: int
) -> bool:
    column = tally.columns
    rows = rows[column["end_perf_ns"][rows] > scope.from_ns]
    computed = np.nansum(column["usage_prompt_tokens"][rows] - column["usage_cached_tokens"][rows])
    queued = [s for s in samples if s.waiting and scope.from_ns <= s.perf_ns <= scope.until_ns]
    blocked = sum(sample.held_blocks > _FULL_FROM * kv_blocks for sample in queued)
    evicted = np.nansum(column["evicted_tokens"][rows][tally.has_status("ok")[rows]])
    return bool(evicted > _SHORT_OF_MEMORY_FROM * computed or blocked > _SHORT_OF_MEMORY_FROM * len(queued))


def _covered_by_ns(at_ns: Floats, starts_ns: Floats, ends_ns: Floats) -> Floats:
    """For each moment, how much of the time before it lies within any of the spans."""
    known = np.flatnonzero(~np.isnan(starts_ns + ends_ns))
    if not known.size:
        return np.zeros_like(at_ns)
    order = known[np.argsort(starts_ns[known])]
    ends_ns = np.maximum.accumulate(ends_ns[order])
    starts_ns = np.maximum(starts_ns[order], np.concatenate([[0], ends_ns[:-1]]))
    covered_ns = np.cumsum(ends_ns - starts_ns)
    edges_ns = np.column_stack([starts_ns, ends_ns]).ravel()
    levels_ns = np.column_stack([covered_ns - (ends_ns - starts_ns), covered_ns]).ravel()
    return np.asarray(np.interp(at_ns, edges_ns, levels_ns))
