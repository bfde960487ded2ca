import json
import stat
from pathlib import Path

import pytest

import dagreplay
from examples import incident
from tests.support.scripted import scripted, streamed
from tests.support.traces import DATA, edges_of, read_lines, records_of, write_lines

COMMITS, LIFECYCLE = DATA / "commits.jsonl", DATA / "lifecycle.jsonl"
SNAPSHOTS = {line["branch_id"]: line for line in read_lines(COMMITS) if line["event"] == "commit"}
MODELS = [{"id": "fixture-model"}, {"id": "newer"}]


async def as_recorded_but_for_billing(call):
    return streamed("Refunds fell." if call.id == "step-2" else SNAPSHOTS[call.id]["output"])


def edited(change):
    lines = read_lines(COMMITS)
    change(lines[-1])
    return write_lines("edited.jsonl", lines)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_server_receives_each_snapshot_as_frozen(workers):
    with scripted(as_recorded_but_for_billing, MODELS) as (url, calls):
        run = dagreplay.run([COMMITS, LIFECYCLE], "run", url=url, extra_body={"seed": 1}, workers=workers)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert {call.id: call.body for call in calls} == {
        name: line["frozen_input_snapshot"] | streaming for name, line in SNAPSHOTS.items()
    }
    assert run.records.filter("parent_truncated")["request_id"].to_list() == ["synthesis-2"]
    assert (run.exit_code, len(calls), run.records["input_length"].null_count()) == (0, 7, 7)
    assert dagreplay.verify(run)


def test_commits_wait_for_their_agent_or_else_their_parent():
    edges = edges_of(dagreplay.load([LIFECYCLE, COMMITS]))
    assert (edges["plan"], edges["step-4"], edges["synthesis-2"]) == (
        [],
        [("plan", "spawn", "completion", 0)],
        [("step-4", "spawn", "completion", 0)],
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line.pop("frozen_input_snapshot"),
        lambda line: line.update(frozen_input_snapshot={}, snapshot_sha256=None),
        lambda line: line.update(frozen_input_snapshot={"messages": []}, snapshot_sha256=None),
        lambda line: line.update(frozen_input_snapshot="text"),
        lambda line: line["frozen_input_snapshot"].update(max_tokens=25),
    ],
)
def test_a_lost_or_changed_snapshot_is_refused_and_nothing_is_sent(cli, damage):
    with scripted() as (url, calls):
        result = cli("run", edited(damage), LIFECYCLE, "--url", url)
    assert (result.code, calls) == (2, [])
    assert "branch 'synthesis-2' is unreplayable" in result.err
    assert "its parent 'executor-4' was reclaimed" in result.err


def test_the_error_names_every_lost_branch():
    lines = [{**line, "frozen_input_snapshot": None} for line in SNAPSHOTS.values()]
    with pytest.raises(dagreplay.UnreplayableBranchError) as caught:
        dagreplay.load(write_lines("lost.jsonl", lines))
    assert caught.value.branches.keys() == SNAPSHOTS.keys()


def test_skipping_records_the_branch_and_runs_its_descendants(cli):
    lines = read_lines(COMMITS)
    lines[4].pop("frozen_input_snapshot")
    with scripted(as_recorded_but_for_billing, MODELS) as (url, calls):
        result = cli("run", write_lines("lost.jsonl", lines), "--out", "run", "--url", url, "--skip-unreplayable")
    lost, child = records_of("run")["step-4"], records_of("run")["synthesis-2"]
    assert (result.code, lost["status"], child["status"], child["due_perf_ns"]) == (
        1,
        "unreplayable",
        "ok",
        lost["due_perf_ns"],
    )
    assert "step-4" not in {call.id for call in calls}
    assert dagreplay.verify("run")


def test_an_unknown_parent_counts_as_truncated_and_no_digest_as_unverified():
    trace = dagreplay.load(edited(lambda line: line.update(parent_agent_id="stranger", snapshot_sha256=None)))
    assert trace.graph.frozen_inputs["synthesis-2"].parent_truncated
    assert "Unverified" in trace.notes[0]


def test_an_abandoned_branch_is_not_replayed_even_if_committed():
    abandon = {"event": "abandon", "branch_id": "step-2", "agent_id": "executor-2", "logical_time": 500}
    assert "step-2" not in dagreplay.load([COMMITS, write_lines("more.jsonl", [abandon])]).graph.index_of


def test_compare_finds_the_first_different_output_and_any_change_of_model(cli):
    with scripted(as_recorded_but_for_billing, MODELS) as (url, _):
        dagreplay.run(COMMITS, "run", url=url, model="newer", headers={"X-Word": "customer"})
    for arguments in (["run"], [COMMITS, "run"]):
        result = cli("compare", *arguments)
        assert result.code == 0
        for text in (
            "1 different, 6 same",
            "planner: step-2, at character 9",
            "Refunds rose.",
            "Refunds fell.",
            "from fixture-model to newer",
        ):
            assert text in result.out


def test_compare_refuses_runs_whose_inputs_differ(cli):
    def reword(line):
        line["frozen_input_snapshot"]["messages"][0]["content"] = "Anything goes."
        del line["snapshot_sha256"]

    with scripted(as_recorded_but_for_billing, MODELS) as (url, _):
        for name, log in (("first", COMMITS), ("again", COMMITS), ("other", edited(reword))):
            dagreplay.run(log, name, url=url)
    assert "A against B: 7 same" in cli("compare", "first", "again").out
    for arguments in (("first", "other"), (COMMITS, "other")):
        result = cli("compare", *arguments)
        assert (result.code, "different inputs" in result.err) == (2, True)


def test_whatever_holds_recorded_text_is_for_its_owner_only():
    with scripted(as_recorded_but_for_billing, MODELS) as (url, _):
        run = dagreplay.run(COMMITS, "run", url=url)
    for path in (run.folder, run.folder / "outputs.jsonl", dagreplay.report(run, out="page.html")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_convert_shares_the_shape_and_none_of_the_text(cli):
    assert "estimated" in cli("convert", COMMITS, "--out", "shape.jsonl").err
    assert "estimated" in cli("inspect", COMMITS).out
    assert "customer" not in Path("shape.jsonl").read_text()
    ids = {item["request_id"]: item["hash_ids"] for item in read_lines("shape.jsonl")[1:]}
    assert ids["plan"][:-1] == ids["synthesis-2"][: len(ids["plan"]) - 1] != []
    assert json.loads(cli("simulate", COMMITS, "--json").out)["metrics"]["cache_reuse"] is not None


def test_the_incident_is_reproduced_although_its_parent_was_reclaimed():
    run, rebuilt_reply = incident.act_out(Path())
    replies = dict(run.outputs.select("request_id", "output").rows())
    assert [name for name, reply in replies.items() if reply == incident.REFUSAL] == ["synthesis-2"]
    assert (len(replies), rebuilt_reply == incident.REFUSAL) == (7, False)
    assert run.records.filter("parent_truncated")["request_id"].to_list() == ["synthesis-2"]
