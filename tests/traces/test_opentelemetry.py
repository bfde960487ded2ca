import json
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import MS, write_lines
from tests.traces.by_length import links, shared
from tests.traces.samples import FINDING, LOOK_UP, QUESTION, SAMPLES, otlp, otlp_span, span, unix_us


def load(*spans):
    return dagreplay.load(write_lines("spans.json", [{"spans": spans}]))


def agent(name, start_s, end_s, parent=None, **attributes):
    return span(name, start_s, end_s, parent, operation__name="invoke_agent", **attributes)


def jaeger_span(flat):
    return {
        "traceID": flat["trace_id"],
        "spanID": flat["span_id"],
        "references": [{"refType": "CHILD_OF", "spanID": parent} for parent in [flat["parent_span_id"]] if parent],
        "startTime": unix_us(flat["start_time"]),
        "duration": unix_us(flat["end_time"]) - unix_us(flat["start_time"]),
        "tags": [{"key": key, "type": "x", "value": value} for key, value in flat["attributes"].items()],
    }


WRAPPERS = {
    "flat": lambda spans: [{"spans": spans}],
    "flat, without a zone": lambda spans: [{"spans": json.loads(json.dumps(spans).replace('Z"', '"'))}],
    "a span to a line": lambda spans: spans,
    "OTLP, a batch to a line, some twice": lambda spans: [otlp(*spans[:4]), {"resourceLogs": []}, otlp(*spans[2:])],
    "Tempo": lambda spans: [{"batches": [{"instrumentationLibrarySpans": [{"spans": list(map(otlp_span, spans))}]}]}],
    "Jaeger": lambda spans: [{"data": [{"spans": list(map(jaeger_span, spans))}], "total": 0}],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_without_messages_the_span_tree_gives_sessions_spawns_and_joins(wrapper):
    spans = [
        span("last", 62, 63, "main", 900),
        agent("main", 0, 63, tokens=2300),
        span("first", 0, 2, "main", 700),
        span("tool", 2, 61, "main", operation__name="execute_tool"),
        agent("child", 2, 61, "tool"),
        span("c1", 2.5, 30, "child", 300),
        span("c2", 31, 61, "child", 400),
    ]
    trace = dagreplay.load(write_lines("spans.json", WRAPPERS[wrapper](spans)))
    assert links(trace) == {
        700: [],
        300: [(700, "spawn", 0.5)],
        400: [(300, "sequence", 1)],
        900: [(400, "join", 1), (700, "sequence", 1)],
    }
    assert (shared(trace, 700, 900), shared(trace, 700, 300)) == (640, 0)


def test_a_call_that_several_layers_report_counts_once_and_a_turn_under_the_turn_before_stays():
    nested = span("outer", 0, 3, None, 700), span("http", 0.5, 2.5, "outer"), span("inner", 1, 2, "http", 700)
    trace = load(*nested, span("again", 4, 5, "inner", 700), span("next", 6, 7, "again", 900))
    assert [(r.input_length, r.recorded_ns / MS) for r in trace.graph.requests] == [(700, 1e3), (700, 1e3), (900, 1e3)]


def test_failed_calls_and_embeddings_are_left_out_and_the_summary_says_so():
    failed = {**span("failed", 0, 1, None, 50), "status": {"code": "STATUS_CODE_ERROR"}}
    trace = load(failed, span("e", 1, 2, None, 60, operation__name="embeddings"), span("a", 2, 3, None, 700))
    assert (links(trace), "1 embedding or rerank call and 1 failed" in trace.doubts[0]) == ({700: []}, True)


def test_a_conversation_is_one_play_across_traces_and_its_id_is_not_kept():
    turns = [
        item
        for number, name in enumerate("tu")
        for item in (
            agent("g", 10 * number, 10 * number + 2, trace=name, conversation__id="ottoline@example.org"),
            span("c", 10 * number, 10 * number + 2, "g", 700 + 200 * number, name),
        )
    ]
    trace = load(*turns, span("other", 5, 6, None, 100, "v"))
    assert (links(trace), list(trace.pauses.values())) == ({700: [], 900: [(700, "sequence", 8)], 100: []}, ["think"])
    assert [(play.id, play.lead.not_before_ns / MS) for play in trace.graph.plays] == [("t", 0), ("v", 5000)]


def test_calls_that_overlap_stay_side_by_side():
    found = links(load(span("a", 0, 4, None, 100), span("b", 1, 5, None, 200), span("c", 6, 7, None, 300)))
    assert found == {100: [], 200: [(100, "spawn", 1)], 300: [(100, "sequence", 1), (200, "join", 1)]}


def test_agents_in_a_pipeline_wait_for_those_before_them():
    stages = {"plan": (0, 1, 100), "left": (2, 5, 200), "right": (2, 6, 300), "sum": (7, 8, 400)}
    spans = [agent(name, *stage[:2], agent__name=name) for name, stage in stages.items()]
    spans += [span(f"{name}-call", start_s, end_s, name, tokens) for name, (start_s, end_s, tokens) in stages.items()]
    assert links(load(*spans)) == {
        100: [],
        200: [(100, "spawn", 1)],
        300: [(100, "spawn", 1)],
        400: [(200, "join", 1), (300, "spawn", 1)],
    }


TEXT = QUESTION["parts"][0]["content"]
CALL = {"id": "call-1", "function": {"name": "f", "arguments": '{"a":"b"}'}}
CHAT = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call-1", "content": "secret result"},
]
FLAT_CALL = {"role": "assistant", "tool_calls__0__id": "call-1", "tool_calls__0__name": "f"}
FLAT = [CHAT[0], {**FLAT_CALL, "tool_calls__0__arguments": '{"a":"b"}'}, CHAT[2]]


def as_json(inputs, outputs):
    return {"input__messages": json.dumps(inputs), "output__messages": json.dumps(outputs)}


def as_values(inputs, outputs):
    return {"input__messages": inputs, "output__messages": outputs}


def flattened(inputs, outputs):
    sides = {"prompt": inputs, "completion": outputs}
    return {f"{side}__{n}__{k}": v for side in sides for n, entry in enumerate(sides[side]) for k, v in entry.items()}


@pytest.mark.parametrize(
    ("recorded", "history"),
    [(as_json, [QUESTION, LOOK_UP, FINDING]), (as_json, CHAT), (as_values, CHAT), (flattened, FLAT)],
)
def test_with_messages_a_call_goes_on_from_the_one_whose_history_it_has(recorded, history):
    trace = load(
        span("a", 0, 1, None, 100, **recorded(history[:1], history[1:2])),
        span("unrelated", 1, 2, None, 110, **recorded([{"role": "user", "content": "Give this a title."}], [])),
        span("b", 3, 4, None, 130, **recorded(history, [])),
    )
    assert ((100, "sequence") in [link[:2] for link in links(trace)[130]], len(trace.graph.plays)) == (True, 1)
    assert (shared(trace, 100, 130), shared(trace, 100, 110), trace.pauses) == (96, 0, {"t:b": "tool"})
    assert [request.reply_tokens for request in trace.graph.requests if request.id == "t:b"] == [9]


def test_messages_that_a_collector_cut_short_leave_the_span_tree():
    cut = json.dumps([QUESTION])[:80]
    trace = load(span("a", 0, 1, None, 700, input__messages=cut), span("b", 2, 3, None, 900, input__messages=cut))
    assert (shared(trace, 700, 900), "whole messages" in trace.doubts[0]) == (640, True)


def test_plays_with_and_without_messages_keep_one_clock_and_no_text_is_kept():
    late = otlp(span("z", 20, 21, None, 50, "z", **as_json([QUESTION], [])))
    run = dagreplay.simulate(write_lines("spans.jsonl", [*SAMPLES["opentelemetry"], late]), "run")
    assert [(play.id, play.lead.not_before_ns / MS) for play in run.graph.plays] == [("t", 0), ("u", 1e3), ("z", 2e4)]
    assert (shared(run, 100, 130), shared(run, 200, 300)) == (96, 192)
    assert not [path for path in run.folder.iterdir() if b"secret" in path.read_bytes()]


def test_spans_as_the_console_exporter_prints_them_give_the_same_graph():
    def printed(flat):
        ids = {name: flat.pop(name) for name in ("trace_id", "span_id")}
        status = {"status_code": "ERROR" if flat.pop("status", None) else "UNSET"}
        return json.dumps({"context": ids, "parent_id": flat.pop("parent_span_id"), **flat, "status": status}, indent=4)

    failed = span("failed", 4, 5, None, 300) | {"status": {"code": 2}}
    spans = [span("outer", 0, 1, None, 100), span("inner", 0, 1, "outer", 100), span("next", 2, 3, None, 200), failed]
    Path("console.txt").write_text("\n".join(printed(dict(flat)) for flat in spans))
    assert links(dagreplay.load("console.txt")) == {100: [], 200: [(100, "sequence", 1)]}


def test_a_call_with_only_an_output_count_is_said_to_be_left_out():
    spans = [span("a", 0, 1, usage__output_tokens=5), span("b", 2, 3, None, 200)]
    assert "Left out: 1 failed or empty call." in dagreplay.load(write_lines("spans", [{"spans": spans}])).notes
