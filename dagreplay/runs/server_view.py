"""The load as the server saw it: scraped in a live run, and sampled in a simulated one."""

from typing import TypedDict

import polars as pl

from dagreplay.runs.layout import Manifest
from dagreplay.support.display import Table, format_number, format_share
from graphcore.units import NS_PER_S
from graphcore.wording import counted

_COUNTERS = ("prompt_tokens", "hit_tokens", "preemptions")


class ServerView(TypedDict):
    """Over the time that the run's rates cover. Requests are summed over the replicas."""

    samples: int
    replicas: int
    mean_running: float | None
    mean_waiting: float | None
    mean_kv_used: float | None
    peak_kv_used: float | None
    """Of the fullest replica."""
    hit_share: float | None
    preemptions: float | None


def load_from_scrapes(scraped: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    """Replicas are numbered by page, and then by engine. Counters become their rise since the sample before."""

    def rise(name: str) -> pl.Expr:
        # A counter may appear only once it has counted something, and it starts again when its server does.
        total = pl.col(name).forward_fill().fill_null(0)
        step = pl.when(total.diff() < 0).then(total).otherwise(total.diff()).fill_null(0)
        return pl.when(pl.col(name).is_not_null().any()).then(step).over("page", "engine").alias(name)

    return scraped.sort("perf_ns", maintain_order=True).select(
        _seconds(manifest),
        (pl.struct("page", "engine").rank("dense") - 1).cast(pl.Int64).alias("replica"),
        "running",
        "waiting",
        "kv_used",
        *map(rise, _COUNTERS),
    )


def load_from_samples(replicas: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    server = manifest.server
    is_prefill = pl.col("replica") >= server.get("replicas", 1)
    blocks = pl.when(is_prefill).then((server.get("prefill") or {}).get("kv_blocks")).otherwise(server.get("kv_blocks"))
    return replicas.select(
        _seconds(manifest),
        "replica",
        pl.col("running", "waiting").cast(pl.Float64),
        (pl.col("held_blocks") / blocks.cast(pl.Float64)).alias("kv_used"),
        *(pl.lit(None, pl.Float64).alias(name) for name in _COUNTERS),
    )


def _seconds(manifest: Manifest) -> pl.Expr:
    return ((pl.col("perf_ns") - manifest.origin_perf_ns) / NS_PER_S).alias("at_s")


def server_view(load: pl.DataFrame, manifest: Manifest, window_s: tuple[float, float]) -> ServerView | None:
    at_s, (start_s, end_s) = pl.col("at_s"), window_s
    inside = load.filter(at_s.is_between(start_s, end_s))
    if inside.is_empty():
        return None
    means = inside.group_by("replica").agg(pl.col("running", "waiting", "kv_used").mean())
    # A rise belongs to the time before its sample, so the first sample after the window still counts.
    rises = load.filter(at_s > start_s, at_s.shift(fill_value=start_s).over("replica") < end_s)
    prompt, hits, preemptions = (_total(rises[name]) for name in _COUNTERS)
    is_scraped, measured = manifest.mode != "sim", manifest.metrics
    return ServerView(
        samples=len(inside) // len(means),
        replicas=len(means),
        mean_running=_total(means["running"]),
        mean_waiting=_total(means["waiting"]),
        mean_kv_used=means.select(pl.col("kv_used").mean()).item(),
        peak_kv_used=inside.select(pl.col("kv_used").max()).item(),
        hit_share=(hits / prompt if prompt and hits is not None else None) if is_scraped else measured["cache_reuse"],
        preemptions=preemptions if is_scraped else measured["preemptions"],
    )


def _total(values: pl.Series) -> float | None:
    return float(values.sum()) if values.count() else None


def view_table(view: ServerView) -> Table:
    kv_used = f"{format_share(view['mean_kv_used'])} on average, {format_share(view['peak_kv_used'])} at most"
    rows = {
        "running": (view["mean_running"], f"{format_number(view['mean_running'])} requests on average"),
        "waiting": (view["mean_waiting"], f"{format_number(view['mean_waiting'])} requests on average"),
        "KV in use": (view["mean_kv_used"], kv_used),
        "cache hits": (view["hit_share"], f"{format_share(view['hit_share'])} of prompt tokens"),
        "preemptions": (view["preemptions"], f"{view['preemptions'] or 0:,.0f}"),
    }
    return Table(
        title=f"The server's view, from {counted(view['samples'], 'sample')} of {counted(view['replicas'], 'replica')}",
        rows=[(name, text) for name, (value, text) in rows.items() if value is not None],
    )
