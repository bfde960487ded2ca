"""Reads the public table of measured deployments, and replays a row's load on a server file."""

import csv
import gzip
import random
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import cast

import attrs
import numpy as np
from msgspec.structs import replace

import dagreplay
from dagreplay.hardware.corrections import Corrections
from dagreplay.hardware.estimator import estimate_server, pooled_server
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.options import Hardware
from dagreplay.hardware.sampling import Floats
from dagreplay.server_files.loading import load_scenario
from dagreplay.server_files.writing import to_toml
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.load import Load
from graphcore.options import ReplayOptions
from graphcore.record import Record
from sim.batching.replica import StretchLog
from sim.config import Batching, EngineName, KvPrecision, Precision
from sim.driver import simulate_load

_REQUESTS_PER_CLIENT = 10
_MANY_CLIENTS, _REQUESTS_PER_CLIENT_OF_MANY = 512, 3
"""Above this, each client sends fewer requests than the real ones did, to save time."""
_SHORTEST_SHARE = 0.8


@attrs.frozen(order=True)
class ClosedLoop:
    """A closed loop of clients that start together."""

    input_tokens: int
    output_tokens: int
    clients: int
    varies: bool
    """InferenceX draws each length from 80-100% of the stated one."""


@attrs.frozen
class Pool:
    layout: Layout
    copies: int

    @property
    def replicas(self) -> int:
        return self.copies * self.layout.dp


@attrs.frozen
class Measurement:
    hardware: Hardware
    pool: Pool | None
    """The only pool, or the decode pool. None if the row does not say what it was."""
    prefill: Pool | None
    is_pooled: bool
    load: ClosedLoop | None
    times_ms: tuple[float, float]
    """Mean TPOT and TTFT."""
    by_inferencex: bool


def read_table(path: Path) -> list[Measurement]:
    with gzip.open(path, "rt") as file:
        return [_measurement(row) for row in csv.DictReader(file)]


def _measurement(row: dict[str, str]) -> Measurement:
    by_inferencex, is_pooled = row["source"] == "inferencex", row["mode"] == "disagg"
    precision = cast(Precision, row["precision"] or "bf16")
    hardware = Hardware(
        model=row["model_path"],
        gpu=row["system"],
        engine=cast(EngineName, row["backend"]),
        precision=precision,
        kv_precision=_kv_precision(row),
    )
    clients = int(row["concurrency"] or 0)
    return Measurement(
        hardware,
        _pool(row, "decode_") if is_pooled else _only_pool(row),
        _pool(row, "prefill_") if is_pooled else None,
        is_pooled,
        ClosedLoop(int(row["isl"]), int(row["osl"]), clients, by_inferencex) if clients else None,
        (float(row["silicon_tpot_ms"]), float(row["silicon_ttft_ms"])),
        by_inferencex,
    )


def _kv_precision(row: dict[str, str]) -> KvPrecision:
    """The table does not say. This assumes 8 bits with quantised weights, but for a few deployments on Hopper."""
    model, on_hopper = row["model_path"], row["system"].startswith("h")
    left_alone = "gpt-oss" in model or "Qwen3-" in model or ("DeepSeek" in model and row["backend"] == "sglang")
    is_quantised = row["precision"] in ("fp8", "fp4")
    return "fp8" if is_quantised and not (on_hopper and left_alone and row["backend"] != "trtllm") else "bf16"


def _sizes(row: dict[str, str], prefix: str) -> list[int]:
    return [int(float(row[f"{prefix}{name}_size"] or 0)) or 1 for name in ("tp", "attention_dp", "moe_tp", "moe_ep")]


def _only_pool(row: dict[str, str]) -> Pool | None:
    """Many InferenceX rows count their GPUs twice, as tp times ep. Some runs are in the table in both forms."""
    tp, dp, expert_tp, ep = _sizes(row, "")
    if not row["tp_size"] or (row["system"] == "gb200" and tp > 8):  # The second kind is a whole pooled cluster.
        return None
    if "inferencex" in row["source"] and expert_tp == ep > 1 and row["attention_dp_size"]:
        return Pool(Layout(ep, ep) if dp == 1 else Layout(1, ep, ep), 1)
    if tp == dp > 1:
        return Pool(Layout(tp, tp), 1)
    return Pool(Layout(tp, ep, max(1, expert_tp * ep // tp)), 1)


def _pool(row: dict[str, str], prefix: str) -> Pool | None:
    tp, dp, _, ep = _sizes(row, prefix)
    copies = row[f"{prefix}num_workers"]
    return Pool(Layout(tp, ep, dp), int(float(copies))) if copies else None


@cache
def _graph(load: ClosedLoop) -> Graph:
    chance, share = random.Random(0), _SHORTEST_SHARE if load.varies else 1
    lines = ["start_s,end_s,client,input_tokens,output_tokens"]
    each = _REQUESTS_PER_CLIENT if load.clients <= _MANY_CLIENTS else _REQUESTS_PER_CLIENT_OF_MANY
    for number in range(load.clients * each):
        lengths = (chance.randint(round(share * most), most) for most in (load.input_tokens, load.output_tokens))
        lines.append(",".join(map(str, (0, 0, number, *lengths))))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "load.csv")).write_text("\n".join(lines))
        return dagreplay.load(path).graph


def replay(server: Batching, load: ClosedLoop, log: StretchLog | None = None) -> list[Record]:
    """On the server as its file says it."""
    records: list[Record] = []
    scenario = attrs.evolve(load_scenario(tomllib.loads(to_toml(server))), log=log)
    simulate_load(
        Load(_graph(load), ReplayOptions(lanes=load.clients)), scenario, lambda _, record: records.append(record)
    )
    return records


def mean_times_ms(records: list[Record]) -> tuple[float, float]:
    """TPOT and TTFT. They are NaN if a request failed."""
    times = [(r.start_perf_ns, r.first_token_perf_ns, r.last_token_perf_ns, r.streamed_tokens) for r in records]
    start_ns, first_ns, last_ns, tokens = np.array(times, float).T
    return float(np.mean((last_ns - first_ns) / (tokens - 1)) / 1e6), float(np.mean(first_ns - start_ns) / 1e6)


def predicted_ms(server: Batching, load: ClosedLoop) -> tuple[float, float]:
    return mean_times_ms(replay(server, load))


def pooled_errors(table: Iterable[Measurement], corrections: Corrections | None = None) -> Iterator[Floats]:
    """In TPOT and TTFT, for each row that says its workers and clients, and whose layouts `estimate` accepts."""
    for row in table:
        if row.prefill and row.pool and row.load:
            try:
                prefill, decode = (
                    replace(estimate_server(row.hardware, pool.layout, corrections=corrections), replicas=pool.replicas)
                    for pool in (row.prefill, row.pool)
                )
            except InputError:
                continue
            yield np.divide(predicted_ms(pooled_server(prefill, decode), row.load), row.times_ms) - 1
