import random
from contextlib import suppress
from types import SimpleNamespace

import polars as pl
import pytest

import dagreplay
from dagreplay.capacity.answers import answers
from dagreplay.capacity.edge import find_edge
from dagreplay.capacity.finding import finding
from dagreplay.capacity.point import Point
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.search import Searcher, interval
from dagreplay.capacity.sweep_folder import StoredPoint
from dagreplay.runs.targets import Targets
from dagreplay.server_files.loading import load_scenario
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from tests.support.traces import synthetic

ONE_AT_A_TIME = {"max_sequences": 1, "step": {"base_ms": 10}}


@pytest.fixture
def closed_loop():
    """Each request takes 10 ms alone, so with N lanes on R replicas its TTFT is 10 N / R ms."""
    return synthetic("chains --plays 4 --turns 10 --delay-ms 0 --output-tokens 1")


def searched(axis, attainment_at, budget=10**6):
    searcher, windows = Searcher(axis, 0.9, budget), {}
    search = searcher.search(8)
    asked = next(search)
    with suppress(StopIteration):
        while True:
            rows = [PointRow(status="ok", tallies=(attainment_at(v), 1, None, None), records=5000) for v, _ in asked]
            for (value, number), found in zip(asked, rows, strict=True):
                assert len(windows.setdefault(value, [])) == number
                windows[value].append(found)
            asked = search.send(rows)
    return find_edge(windows, 0.9, more_is_lighter=axis == "replicas")


@pytest.mark.parametrize("truth", [1, 2, 7, 8, 33, 500, 20_000])
def test_the_interval_holds_a_sharp_edge_and_is_within_a_tenth(truth):
    low, high = interval(searched("lanes", lambda lanes: lanes <= truth), "lanes")
    assert truth * 0.9 <= low <= truth <= high <= truth * 1.1


def test_the_interval_holds_a_noisy_edge_about_nine_times_in_ten():
    chance = random.Random(0)
    edges = [searched("lanes", lambda lanes: 1 - lanes / 1000 + chance.gauss(0, 0.015)) for _ in range(40)]
    spans = [interval(edge, "lanes") for edge in edges]
    assert sum(low <= 100 <= high for low, high in spans) >= 33
    assert all(88 <= edge.value <= 112 for edge in edges)


def test_a_narrow_peak_that_doubling_steps_over_is_found():
    edge = searched("replicas", lambda replicas: 0.95 if 10 <= replicas <= 13 else 0.8 - abs(replicas - 11) / 2000)
    assert edge.value == 10


def test_a_lighter_load_that_misses_is_flagged():
    assert searched("replicas", lambda replicas: 0.95 if 3 <= replicas <= 8 else 0.5).surely_missed == []
    windows = {
        n: [PointRow(status="ok", tallies=(share, 1, None, None))] * 2 for n, share in ((1, 0.5), (2, 1), (4, 0))
    }
    assert find_edge(windows, 0.9, more_is_lighter=False).surely_missed == [1]


def test_a_search_finds_the_most_lanes_the_fewest_replicas_and_the_highest_rate(closed_loop):
    options = {"server": ONE_AT_A_TIME, "warmup_s": 0.3, "grace_s": 0.3, "jobs": 1}  # It settles within a few turns.
    lanes = dagreplay.sweep(closed_loop, "lanes", find="lanes", ttft_ms=75, **options)
    (most,) = lanes.answers
    assert (most.value, most.low, most.high, most.settled, most.bottleneck) == (7, 7, 7, True, "prefill")
    table = pl.read_csv("lanes/sweep.csv").filter(pl.col("lanes").is_in([7, 8]))
    assert (table["meets_targets"].to_list(), table["goodput_per_s"].to_list()) == ([True, False], [100, 0])
    assert dagreplay.load_sweep("lanes").answers == [most]
    (fewest,) = dagreplay.sweep(closed_loop, find="replicas", lanes=12, ttft_ms=35, **options).answers
    assert fewest.value == 4
    # With one turn it is an M/D/1 queue, in which nine in ten wait no longer than two turns at a load of 0.589.
    single = synthetic("chains --plays 4 --turns 1 --output-tokens 1", "single.jsonl")
    (highest,) = dagreplay.sweep(single, find="rate", ttft_ms=30, budget_requests=36_000, **options).answers
    assert highest.value == pytest.approx(58.9, rel=0.06)


def test_where_an_idle_server_misses_the_answer_is_the_targets_that_it_would_meet(cli, closed_loop):
    server = "--server", "fixed", "--set", "ttft_ms=12"
    result = cli("sweep", closed_loop, "--out", "none", "--find", "lanes", "--ttft-ms", 5, *server)
    assert (result.code, "even an idle server misses" in " ".join(result.out.split())) == (1, True)
    (answer,) = dagreplay.load_sweep("none").answers
    assert (answer.value, answer.reachable) == (None, {"ttft_ms": 12})


def test_an_answer_says_when_no_target_limits_queueing(closed_loop):
    options = {"steady": True, "duration_s": 1, "server": ONE_AT_A_TIME, "jobs": 1}
    (answer,) = dagreplay.sweep(closed_loop, vary={"lanes": [20]}, itl_ms=20, **options).answers
    assert "No target limits queueing, and TTFT p90 is 200 ms" in answer.text


def test_a_search_for_a_rate_stops_halving_once_the_server_is_idle():
    """The idle run just meets the targets, and every steady load just misses them. A play takes 10 s."""
    targets, points = Targets(ttft_ms=1), []
    base = Point(load_scenario("fixed"), ReplayOptions(steady=True), TraceOptions(), targets)
    search = finding({}, base, Searcher("rate", 0.9, 10**6))
    next(search)
    asked = search.send([PointRow(status="ok", meets_targets=True, play_time_mean_s=10, requests_per_s=1)])
    with suppress(StopIteration):
        while True:
            rows = [
                PointRow(status="ok", tallies=(89, 100, None, None), mean_plays=10 * t.values["rate"]) for t in asked
            ]
            points += (StoredPoint(t.values, t.window, row=found) for t, found in zip(asked, rows, strict=True))
            asked = search.send(rows)
    (answer,) = answers(points, "rate", targets, SimpleNamespace(mode="sim", complete=True))
    assert (answer.value, answer.settled) == (None, True)
    assert 0.002 < min(point.values["rate"] for point in points) < 0.005


def test_a_search_for_replicas_asks_for_a_load(closed_loop):
    with pytest.raises(dagreplay.InputError, match=r"find.*replicas.* needs a load"):
        dagreplay.sweep(closed_loop, find="replicas", ttft_ms=10)


def test_a_search_that_runs_out_of_budget_says_so(closed_loop):
    (answer,) = dagreplay.sweep(closed_loop, find="lanes", ttft_ms=1000, server="fixed", budget_requests=9000).answers
    assert (answer.settled, answer.high, "budget ran out" in answer.text) == (False, None, True)


def test_a_search_that_met_a_failure_is_not_settled(closed_loop):
    def fragile(request, replicas):
        return 1 // (replicas[0].load < 3) - 1

    result = dagreplay.sweep(closed_loop, find="lanes", ttft_ms=1e3, settings={"router": fragile})
    assert (result.answers[0].settled, "NOT SETTLED" in repr(result), result.exit_code) == (False, True, 1)


def test_a_search_resumes_and_gives_the_same_table_on_any_number_of_cores(closed_loop, caplog):
    options = {"find": "lanes", "ttft_ms": 35, "server": ONE_AT_A_TIME, "warmup_s": 0.1}
    dagreplay.sweep(closed_loop, "resumed", budget_requests=2500, jobs=1, **options)
    assert (
        dagreplay.sweep(closed_loop, "resumed", jobs=1, **options).rows == dagreplay.sweep(closed_loop, **options).rows
    )


@pytest.mark.parametrize(
    ("cause", "server", "targets"),
    [
        ("prefill", {"step": {"base_ms": 1, "token_ms": 1}}, {"ttft_ms": 1000}),
        ("decode", {"step": {"base_ms": 1, "sequence_ms": 5}}, {"itl_ms": 20}),
        ("KV memory", {"kv_blocks": 100, "step": {"base_ms": 5, "token_ms": 0.05}}, {"ttft_ms": 150}),
    ],
)
def test_the_bottleneck_is_what_the_server_lacks(cause, server, targets):
    trace = synthetic("chains --plays 8 --turns 6 --delay-ms 50 --prompt-tokens 512 --output-tokens 40")
    (point,) = dagreplay.sweep(trace, vary={"lanes": [32]}, steady=True, duration_s=30, server=server, **targets).rows
    assert (point["meets_targets"], point["bottleneck"], point["hot_replica"]) == (False, cause, False)


def test_any_trace_option_can_vary_and_keeps_its_place_in_their_order():
    trace = synthetic("agents --plays 4")
    grid = dagreplay.sweep(trace, vary={"max-idle-s": [0.1, 5], "plays": [1, 3]}, floors="roots", time_scale=2, lanes=2)
    for point in grid.rows:
        shaped = {key: point[key] for key in ("max_idle_s", "plays")}
        alone = dagreplay.simulate(trace, floors="roots", time_scale=2, lanes=2, **shaped)
        assert point["duration_s"] == alone.metrics["duration_s"]
    assert grid.table["duration_s"].n_unique() == 4


def test_a_list_may_mix_the_names_of_routers_with_functions(closed_loop):
    def always_first(request, replicas):
        return 0

    routers = ["least-loaded", always_first, lambda request, replicas: 1, lambda request, replicas: 0]
    grid = dagreplay.sweep(closed_loop, vary={"router": routers}, lanes=2, server=ONE_AT_A_TIME | {"replicas": 2})
    assert grid.table.select("router", "ttft_p50_ms").rows() == [
        ("least-loaded", 10),
        ("always_first()", 20),
        ("lambda()", 20),
        ("lambda() 2", 20),
    ]
