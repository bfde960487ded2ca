"""`plan`'s search, on servers whose best layout is known by arithmetic. It needs no kernel library."""

import pickle
from pathlib import Path

import pytest
from msgspec.structs import replace

import dagreplay
from dagreplay.capacity.point import Evaluator
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.sweep_folder import IDLE, Trial
from dagreplay.capacity.sweeping import Runner
from dagreplay.planning.designs import Design, Fleet
from dagreplay.planning.findings import cost_of
from dagreplay.planning.options import Offer, PlanOptions
from dagreplay.planning.plan_folder import Tried
from dagreplay.planning.searching import PlanSearch
from dagreplay.planning.trials import SIZE, Job, roughly_smallest
from dagreplay.reporting.plan_page import frontier
from dagreplay.runs.targets import Targets
from graphcore.options import ReplayOptions
from sim.config import Basis, Batching, Deployment, Step
from tests.support.traces import synthetic

PLAIN = {"router": "session", "host_gb": 0, "no_pools": True, "budget_requests": 1000}
LONG_REPLIES = "chains --plays 4 --turns 40 --delay-ms 0 --output-tokens 20"


def copy(gpus, base_ms=10, sequence_ms=1, **keys):
    """With n requests in its batch, a token takes base_ms + n * sequence_ms."""
    step, basis = Step(base_ms=base_ms, sequence_ms=sequence_ms), Basis(tpot_error_p90=0.25)
    return Batching(step=step, deployment=Deployment(gpus=gpus), basis=basis, **keys)


class InProcess:
    def __init__(self, trace):
        self.evaluator, self.points = Evaluator(pickle.dumps(trace.graph)), []

    def evaluate(self, points):
        self.points += points
        return enumerate(map(self.evaluator, points))


def searched(layouts, lanes=24, trace="chains --plays 8 --turns 4 --delay-ms 0 --output-tokens 20", **limits):
    options = ReplayOptions(lanes=lanes, steady=True, duration_s=limits.pop("window_s", 2))
    targets = limits.pop("targets", Targets(itl_ms=20))
    search = PlanSearch(Job(Fleet({"gpu": layouts}), options, targets), PlanOptions(**PLAIN | limits))
    pool = InProcess(dagreplay.load(synthetic(trace)))
    search.run(Runner(Path(), search.job.point, pool, lambda _: None, []))
    return search, pool.points


def answers(search):
    return [(own.design.layout, search.job.fleet.gpus(own.design, own.size)) for own in search.confirmations]


def test_the_layout_that_needs_the_fewest_gpus_wins_wherever_it_stands():
    """A replica holds 2, 6 and 40 lanes within the target, and the fastest is too large to be of use."""
    layouts = {"one": copy(1, sequence_ms=4), "two": copy(2, sequence_ms=1.5), "four": copy(4, sequence_ms=0.25)}
    search, _ = searched(layouts | {"sixteen": copy(16, base_ms=1, sequence_ms=0.01)}, top=1)
    assert answers(search) == [("four", 4)]


def test_a_layout_that_misses_when_idle_is_never_put_under_load():
    search, points = searched({"slow": copy(1, base_ms=25), "fast": copy(2, sequence_ms=0.1)})
    assert answers(search) == [("fast", 2)]
    assert {point.scenario.config.deployment.gpus for point in points if not point.idle} == {2}
    assert search.screenings[0].idle["slow"].reachable == {"itl_ms": 26}


def test_a_large_load_is_screened_in_part_and_confirmed_whole():
    search, _ = searched({"only": copy(1, sequence_ms=0.35)}, lanes=260, window_s=0.4, trace=LONG_REPLIES)
    (confirmation,) = search.confirmations
    lanes = {(trial.window is None, search.job.point(trial).options.lanes) for trial, _ in search.trials.values()}
    assert (True, 130) in lanes and {lanes for is_rough, lanes in lanes if not is_rough} == {260}
    assert 9 <= confirmation.size <= 12  # Each holds 28, if the sessions fall evenly.


def test_the_estimates_error_gives_the_sizes_for_a_slower_and_a_faster_server():
    """A replica holds 10 lanes; 6 if a quarter slower, and 15 if as much faster."""
    search, _ = searched({"only": copy(1, sequence_ms=0.99)}, lanes=26, trace=LONG_REPLIES)
    (own,) = search.confirmations
    assert (own.size_if_faster, own.size, own.size_if_slower) == (2, 3, 5)


def test_a_server_that_could_never_be_slower_has_no_upper_size():
    search, _ = searched({"only": copy(1, base_ms=19, sequence_ms=0.01)})
    assert (search.confirmations[0].size, search.confirmations[0].size_if_slower) == (1, None)


def test_no_layout_passes_the_limit_on_gpus():
    search, points = searched({"only": copy(2, sequence_ms=4)}, max_gpus=7)
    assert search.confirmations == []
    assert max(point.scenario.config.total_gpus for point in points if not point.idle) == 6


@pytest.mark.parametrize(("kv_blocks", "has_host"), [(100, True), (100_000, False)])
def test_a_host_tier_is_kept_only_where_it_saves_gpus(kv_blocks, has_host):
    server = replace(copy(1), step=Step(base_ms=1, token_ms=0.02), kv_blocks=kv_blocks, kv_bytes_per_token=100)
    trace = "chains --plays 4 --turns 40 --delay-ms 1000 --prompt-tokens 2048 --output-tokens 2"
    search, _ = searched({"only": server}, trace=trace, targets=Targets(ttft_ms=30), host_gb=1, window_s=4)
    assert [(own.design.host_gb > 0, own.size) for own in search.confirmations] == [(has_host, 1)]


def test_pools_win_where_prompts_would_stall_the_streams():
    server = replace(copy(1), step=Step(base_ms=5, prefill_ms=40))
    trace = "tools --plays 8 --turns 6 --delay-ms 130 --output-tokens 20"
    options = {"trace": trace, "targets": Targets(itl_ms=6), "router": "session,dynamo-kv", "lanes": 8, "top": 1}
    (own,) = searched({"only": server}, **options, no_pools=False)[0].confirmations
    assert (own.design.prefill_layout, own.screening.job.fleet.gpus(own.design, own.size)) == ("only", 2)


def test_a_second_search_in_the_same_folder_simulates_nothing_and_agrees():
    layouts = {"one": copy(1, sequence_ms=2), "two": copy(2)}
    (first, simulated), (second, repeated) = searched(layouts), searched(layouts)
    assert (bool(simulated), repeated, answers(second)) == (True, [], answers(first))


def test_screening_gives_all_designs_one_load_and_confirming_gives_others():
    job = Job(Fleet({"gpu": {"a": copy(1), "b": copy(2)}}), ReplayOptions(lanes=8, steady=True), Targets(itl_ms=20))
    a, b = (Design(gpu="gpu", layout=layout, router="session") for layout in "ab")
    screened = {
        job.point(Trial({**design.values(), SIZE: size}, None, 10)).options.seed for design, size in ((a, 1), (b, 3))
    }
    confirmed = {job.point(Trial({**a.values(), SIZE: 1}, window, 10)).options.seed for window in range(3)}
    assert (len(screened), len(confirmed - screened)) == (1, 3)
    assert job.point(Trial(a.values(), IDLE)).idle


@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
def test_pools_grow_by_one_copy_at_a_time_and_keep_their_share(share):
    fleet = Fleet({"gpu": {"small": copy(2), "large": copy(8)}})
    design = Design(gpu="gpu", layout="large", router="dynamo-kv", prefill_layout="small", prefill_share=share)
    gpus = [fleet.server(design, size).total_gpus for size in range(1, 61)]
    assert gpus == sorted(set(gpus)) == [fleet.gpus(design, size) for size in range(1, 61)]
    assert [fleet.size_within(design, count) for count in (9, 10, gpus[20] + 1)] == [0, 1, 21]
    assert fleet.server(design, 60).prefill.pool_gpus / gpus[-1] == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("start", [1, 7, 64])
@pytest.mark.parametrize("needed", [1, 2, 9, 50, 64, 65])
def test_the_rough_size_meets_the_targets_and_is_within_a_tenth_of_the_least(start, needed):
    asking = roughly_smallest(lambda size: size, start, 64, 1.2)
    (size,) = next(asking)
    with pytest.raises(StopIteration) as stop:
        for _ in range(20):
            (size,) = asking.send([PointRow(status="ok", meets_targets=size >= needed)])
    assert stop.value.value is None if needed > 64 else needed <= stop.value.value <= needed / 0.9


def test_costs_follow_from_the_price_and_the_throughput():
    cost = cost_of(8, 4.5, PointRow(status="ok", output_tokens_per_s=1000, input_tokens_per_s=99_000), lanes=73)
    assert (cost.hour, cost.million_output_tokens, cost.million_tokens, cost.lane_month) == (36, 10, 0.1, 360)


def test_the_frontier_leaves_out_what_misses_or_is_beaten_on_both_axes():
    def point(speed, throughput, meets=True):
        figures = PointRow(status="ok", user_tokens_per_s=speed, output_tokens_per_s=throughput, meets_targets=meets)
        place = {"gpu": "gpu", "gpus": 1, "layout": "", "router": None, "host_gb": 0}
        return Tried(**place, load_divisor=1, is_screening=True, figures=figures)

    points = [point(50, 200), point(5, 20), point(90, 100), point(50, 150), point(20, 300), point(60, 100)]
    assert [one.figures.user_tokens_per_s for one in frontier([*points, point(300, 5, meets=False)])] == [20, 50, 90]


@pytest.mark.parametrize("given", ["h200=3.5,b200=5", ["h200=3.5", " b200 = 5"], {"h200": 3.5, "b200": 5}])
def test_prices_may_be_text_or_a_mapping(given):
    offer = Offer(model="m", gpu=["h200, b200", "h200"], gpu_price=given)
    assert (offer.gpu, offer.gpu_price) == (("h200", "b200"), {"h200": 3.5, "b200": 5})


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--gpu-price h200=$3", "'$3' is not a price"),
        ("--gpu-price h200=0", "--gpu-price must be a finite number, above 0"),
        ("--gpu-price h200=3,h200=4", "two prices for h200"),
        ("--router prefix", "--router must be one of session,"),
        ("--host-gb=-1", "--host-gb must be"),
        ("", "A plan needs a target"),
    ],
)
def test_bad_options_are_refused_by_name(cli, arguments, said):
    outcome = cli("plan", "trace.jsonl", "--model", "m", "--gpu", "h200", "--lanes", 8, *arguments.split())
    assert outcome.code == 2 and said in outcome.err
