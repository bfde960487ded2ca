import attrs
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dagreplay
from graphcore.admission import PlayQueue
from graphcore.engine import Engine
from graphcore.errors import NoticeError, StalledError
from graphcore.graph import Edge, Graph, Play, Request
from graphcore.load import Load
from graphcore.options import ReplayOptions
from graphcore.pace import Pace
from graphcore.record import Record
from tests.support.oracle import judge
from tests.support.steady_oracle import judge_steady
from tests.support.traces import MS, edge, row, write_trace

ORIGIN = 1000 * MS


def engine_for(*rows, lanes=None, on_error="stop-play"):
    graph, records = dagreplay.load(write_trace(*rows)).graph, []
    return Engine(graph, PlayQueue(graph.plays, ORIGIN, lanes), lambda _, r: records.append(r), on_error), records


def end(engine, release, start_ms, end_ms, status="ok"):
    record = msgspec.structs.replace(release.record, status=status, end_perf_ns=ORIGIN + end_ms * MS)
    record.start_perf_ns = None if start_ms is None else ORIGIN + start_ms * MS
    engine.ended(record, record.end_perf_ns)


@st.composite
def graphs(draw):
    rows = []
    for play in range(draw(st.integers(1, 4))):
        names = [f"p{play}r{number}" for number in range(draw(st.integers(1, 6)))]
        for number, name in enumerate(names):
            kinds = st.sampled_from([("sequence", "completion"), ("join", "completion"), ("spawn", "dispatch")])
            waits = draw(
                st.lists(
                    st.tuples(st.integers(0, max(0, number - 1)), st.integers(0, 4), kinds), max_size=min(number, 3)
                )
            )
            edges = [edge(names[parent], delay, *kind) for parent, delay, kind in waits]
            rows.append(row(name, *edges, play=f"p{play}", session=f"s{number % 3}", floor=draw(st.integers(0, 8))))
    return draw(st.permutations(rows))


def drive_with_chaos(engine, records, chance):
    """Requests fail at random, and notices come late, twice and in any order."""
    now, notices, sent = ORIGIN, [], []

    def lateness():
        return chance.choice([0, 0, 1, 7]) * MS

    while engine.unclosed_plays:
        while release := engine.take(now):
            record = release.record
            if not engine.may_send(record.request_id):
                continue
            sent.append(record.request_id)
            fate = chance.choice(["ok"] * 8 + ["error", "unsent"])
            outcome = msgspec.structs.replace(
                record, status="ok" if fate == "ok" else "error", end_perf_ns=now + lateness()
            )
            if fate != "unsent":
                record.start_perf_ns = outcome.start_perf_ns = now
                notices += [(now + lateness(), (record.request_id, now)) for _ in range(chance.randint(0, 2))]
            heard = outcome.end_perf_ns + lateness()
            wrong_repeat = msgspec.structs.replace(outcome, end_perf_ns=outcome.end_perf_ns + 99 * MS)
            notices += [(heard, outcome), (heard + 1 + lateness(), wrong_repeat)]
        if not engine.unclosed_plays:
            break
        now = max(now, min([at for at, _ in notices] + [engine.next_due_ns() or 2**62]))
        chance.shuffle(notices)
        for _, notice in (item for item in notices if item[0] <= now):
            engine.ended(notice, now) if isinstance(notice, Record) else engine.dispatched(*notice)
        notices = [item for item in notices if item[0] > now]
    assert len(sent) == len(set(sent))
    assert all(r.end_perf_ns - (r.start_perf_ns or r.end_perf_ns) < 99 * MS for r in records if r.end_perf_ns)


@settings(max_examples=300)
@given(
    graphs(),
    st.sampled_from([None, 1, 2, 3]),
    st.sampled_from(["stop-play", "abort", "continue"]),
    st.randoms(use_true_random=True),
)
def test_each_request_runs_once_and_on_time_whatever_the_order_of_notices(rows, lanes, on_error, chance):
    engine, records = engine_for(*rows, lanes=lanes, on_error=on_error)
    drive_with_chaos(engine, records, chance)
    judge(rows, msgspec.to_builtins(records), ORIGIN, lanes, on_error)


@settings(max_examples=200)
@given(
    graphs(),
    st.sampled_from([{"lanes": 1}, {"lanes": 3}, {"lanes": 40}, {"rate": 50}, {"rate": 400}]),
    st.sampled_from(["stop-play", "stop-play", "abort", "continue"]),
    st.sampled_from([0, 0.004, 1]),
    st.randoms(use_true_random=True),
)
def test_a_steady_run_keeps_the_contract_whatever_the_order_of_notices(rows, load, on_error, grace_s, chance):
    graph, records, admissions, forgotten = dagreplay.load(write_trace(*rows)).graph, [], [], set()
    times = {"warmup_s": 0.01, "duration_s": 0.04, "grace_s": grace_s}
    options = ReplayOptions(steady=True, on_error=on_error, seed=chance.randrange(100), **load, **times)

    def store(serial, record):
        assert serial // len(rows) not in forgotten
        records.append(record)

    source = Load(graph, options, Pace(0.01, 0.1)).source(ORIGIN, admissions.append)
    engine = Engine(graph, source, store, on_error, forget=forgotten.add)
    drive_with_chaos(engine, records, chance)
    logged = msgspec.json.decode(msgspec.json.encode([admissions, records, engine.ending().window]))
    judge_steady(rows, *logged, attrs.asdict(options) | {"origin_ns": ORIGIN})
    unfinished = {int(r.play_id.rpartition("~")[0] or 0) for r in records if r.status == "cancelled"}
    if on_error != "abort":
        assert {admission.copy for admission in admissions} - forgotten <= unfinished | {admissions[-1].copy}


def test_a_late_notice_keeps_the_original_deadline():
    engine, _ = engine_for(row("plan"), row("act", edge("plan", 30)))
    plan = engine.take(ORIGIN)
    engine.dispatched("plan", ORIGIN)
    assert engine.take(ORIGIN + 500 * MS) is None
    end(engine, plan, 0, 100)
    assert engine.next_due_ns() == ORIGIN + 130 * MS
    assert engine.take(ORIGIN + 130 * MS - 1) is None
    assert engine.take(ORIGIN + 130 * MS).request.id == "act"


def test_the_first_observation_of_a_dispatch_stands():
    engine, records = engine_for(row("a"), row("b", edge("a", 5, "spawn", "dispatch")))
    a = engine.take(ORIGIN)
    engine.dispatched("a", ORIGIN + MS)
    engine.dispatched("a", ORIGIN + 3 * MS)
    end(engine, a, 4, 9)
    assert (engine.next_due_ns(), records[0].start_perf_ns) == (ORIGIN + 6 * MS, ORIGIN + MS)


def test_notice_for_a_closed_play_is_rejected_and_counted():
    engine, records = engine_for(row("a"))
    a = engine.take(ORIGIN)
    end(engine, a, 0, 1)
    end(engine, a, 0, 2)
    engine.dispatched("a", ORIGIN)
    assert (engine.ending().rejected_notices, len(records)) == (2, 1)


def test_an_impossible_notice_is_an_error_that_names_the_request():
    engine, _ = engine_for(row("a"), row("b", edge("a")), row("later", play="q", floor=50))
    a = engine.take(ORIGIN)
    for request_id in ("stranger", "b", "later"):
        with pytest.raises(NoticeError, match=request_id):
            engine.dispatched(request_id, ORIGIN)
    with pytest.raises(NoticeError, match=r"'a' ends .* before it starts"):
        end(engine, a, 5, 4)


def test_requests_due_together_go_in_play_order_then_row_order():
    engine, _ = engine_for(row("q0", play="q"), row("p1", edge("p0", 0, "spawn", "dispatch")), row("p0"), row("p2"))
    order = []
    while release := engine.take(ORIGIN):
        order.append(release.request.id)
        engine.dispatched(release.request.id, ORIGIN)
    assert order == ["p0", "p1", "p2", "q0"]


def test_a_released_request_is_not_sent_once_its_play_has_stopped():
    engine, records = engine_for(row("a"), row("b", edge("a", 0, "spawn", "dispatch")))
    a = engine.take(ORIGIN)
    engine.dispatched("a", ORIGIN)
    assert engine.take(ORIGIN).request.id == "b"
    end(engine, a, 0, 1, "error")
    assert not engine.may_send("b")
    assert (records[1].status, engine.unclosed_plays) == ("skipped", 0)


def test_work_that_can_never_start_is_an_error_and_not_a_hang():
    def request(name, *parents):
        return Request(name, "s", "m", 1, 1, 0, tuple(Edge(parent, "completion", 0, "sequence") for parent in parents))

    unvalidated = Graph((Play("p", (request("a"), request("b", "c"), request("c", "b")), 0),), None)
    engine = Engine(unvalidated, PlayQueue(unvalidated.plays, ORIGIN), lambda *_: None)
    end(engine, engine.take(ORIGIN), 0, 1)
    with pytest.raises(StalledError, match="'b'"):
        engine.next_due_ns()
