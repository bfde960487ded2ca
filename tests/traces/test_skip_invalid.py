"""One bad play in a corpus is refused with the way out, which leaves out that play and no other."""

import json
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import edge, header, row, write_lines
from tests.traces.samples import SAMPLES, bailian_row, call, dynamo_event, otlp, span, tracelab_round, weka_play


def mooncake(**fields):
    return {"input_length": 9, "output_length": 1, "hash_ids": [1], **fields}


def v2(*bad_rows):
    first = row("b1", play="bad", source_play_ordinal=0)
    rest = [{**item, "play_id": "bad", "source_play_ordinal": 0} for item in bad_rows]
    return [header(), first, *rest, row("g", play="good", source_play_ordinal=1)]


# Each has a good play of one request, and a bad play.
CORPORA = {
    "v2, bad rows": v2(row("b2", floor=-1), row("b3", tokens=99)),
    "v2, a cycle": v2(row("b2", edge("b2"))),
    "v2, an id twice": v2(row("b1")),
    "v2, too much of a reply": v2(row("b2", edge("b1"), reply_tokens=7)),
    "v1": [mooncake(request_id="g"), mooncake(request_id="a"), mooncake(request_id="b", wait_for=["a"], delay=-1)],
    "mooncake": [mooncake(session_id=7), mooncake(), mooncake(session_id=7, output_length=-1), mooncake(session_id=7)],
    "weka": [weka_play(call(0, [1], output=-1)), weka_play(call(0, [1]), name="good")],
    "weka, an id twice": [weka_play(call(0, [1]))] * 2,
    "dynamo": [dynamo_event("g", 0, 1), dynamo_event("a", 0, 1, "p"), dynamo_event("b", 5, 1, "c", "p", ids=["x"])],
    "applied compute": [
        {**SAMPLES["applied compute"][0], "num_turns": 5},
        {key: [] if isinstance(value, list) else value for key, value in SAMPLES["applied compute"][0].items()}
        | {"num_turns": 0},
    ],
    "opentelemetry": [otlp(span("a", 0, 1, tokens=9), span("b", 1, 2, tokens=-9), span("a", 0, 1, None, 9, "good"))],
    "tracelab": [tracelab_round(0, 9), tracelab_round(1, -9), tracelab_round(0, 9, session="good")],
    "bailian": [bailian_row(n, parent, at_s, [1]) for n, parent, at_s in ((0, -1, 0), (1, -1, 0), (2, 0, -5))],
}


@pytest.mark.parametrize("kind", CORPORA)
def test_a_bad_play_is_refused_with_the_way_out_and_then_left_out_whole(cli, kind):
    path = write_lines("corpus", CORPORA[kind])
    refusal = cli("simulate", path)
    assert (refusal.code, refusal.err.count("--skip-invalid")) == (2, 1)
    result = cli("simulate", path, "--skip-invalid", "--out", "run")
    assert (result.out + result.err).count("--skip-invalid left out 1 invalid play. The first fault: corpus:") == 1
    assert dagreplay.load_run("run").counts["ok"] == 1


@pytest.mark.parametrize("named", [["folder"], ["folder/bad.json", "folder/good.json"]])
@pytest.mark.parametrize(
    "content", ["", "<html>", json.dumps(SAMPLES["weka"][0])[:-40], json.dumps(SAMPLES["mooncake"][0] | {"delay": 5})]
)
def test_a_broken_file_among_several_can_be_left_out(cli, named, content):
    Path("folder").mkdir()
    write_lines("folder/good.json", [weka_play(call(0, [1]), name="good")])
    Path("folder/bad.json").write_text(content)
    assert "--skip-invalid" in cli("inspect", *named).err
    trace = dagreplay.load(named, skip_invalid=True)
    assert ([play.id for play in trace.graph.plays], "bad.json" in trace.doubts[0]) == (["good"], True)


def test_with_no_valid_play_there_is_no_way_out(cli):
    path = write_lines("play.json", CORPORA["weka"][:1])
    assert "--skip-invalid" not in cli("inspect", path).err
    result = cli("inspect", path, "--skip-invalid")
    assert (result.code, "play.json:1: " in result.err, "No valid play is left" in result.err) == (2, True, True)


def test_a_path_that_does_not_exist_is_never_skipped(cli):
    assert cli("inspect", write_lines("play.json", SAMPLES["weka"]), "typo.json", "--skip-invalid").code == 2
