"""`show`, `--only`, and what `compare` takes for the same output."""

import json

import pytest
from aiohttp import web

import dagreplay
from tests.recording.wire import ask, numbered_replies, request_body
from tests.support.scripted import event, scripted
from tests.support.traces import DATA, FIXTURE, edge, edges_of, row, write_trace


@pytest.fixture
def journal():
    with dagreplay.Journal("j.db") as made:
        for name, agent, parent, at_s, after in (
            ("plan", "boss", None, 10, []),
            ("a1", "a", "boss", 12, []),
            ("b1", "b", "boss", 12, []),
            ("deep", "c", "a", 14, []),
            ("a2", "a", "boss", 16, ["deep"]),
            ("sum", "boss", None, 18, ["a2", "b1"]),
            ("later", "other", None, 900, []),
        ):
            body = request_body("chat", f"To {name}.\x1b[2J", tools=[{"function": {"name": "ls"}}])
            times = {"started_s": at_s, "ended_s": at_s + 1}
            made.commit(name, agent, parent, body, output=f"From {name}.", after=after, **times)
    return "j.db"


def test_show_nests_each_child_under_the_call_that_spawned_it(cli, journal):
    tree = [(call.id, call.depth) for call in dagreplay.show(journal).calls]
    assert tree == [("plan", 0), ("a1", 1), ("deep", 2), ("a2", 1), ("b1", 1), ("sum", 0), ("later", 0)]
    lines = cli("show", journal).out.splitlines()
    assert lines[0] == "Play boss: 6 calls in 4 sessions"
    assert any(line.startswith("    deep ") and line.endswith("From deep.") for line in lines)
    assert [call.id for call in dagreplay.show(journal, "a").calls] == ["a1", "deep", "a2"]
    assert [call["id"] for call in json.loads(cli("show", journal, "other", "--json").out)["calls"]] == ["later"]


def test_show_gives_a_calls_input_and_reply_and_keeps_its_text_from_driving_the_terminal(cli, journal):
    call = dagreplay.show(journal, "sum")
    assert (call.input["messages"][0]["content"], call.output, call.raw_reply) == ("To sum.\x1b[2J", "From sum.", None)
    shown = cli("show", journal, "sum").out
    assert all(text in shown for text in ("a2 (join)", "tools  ls", "To sum.\\x1b[2J", "From sum."))
    assert dagreplay.show(DATA / "commits.jsonl", "plan").input["model"] == "fixture-model"
    for arguments, cause in (([journal, "absent"], "has no 'absent'"), ([FIXTURE], "has no recorded text")):
        result = cli("show", *arguments)
        assert (result.code, cause in result.err) == (2, True)


def test_show_has_failed_calls_too_and_takes_a_calls_number(cli):
    async def answer(call):
        return web.Response(status=400) if b"bad" in call.raw else await numbered_replies()(call)

    with scripted(answer) as (url, _), dagreplay.record(url, "j.db") as proxy:
        ask(proxy.url, "messages", "bad")
        assert dagreplay.show("j.db").calls == []
        _, stream = ask(proxy.url, "messages", "hi", system="Be brief.", stream=True)
    assert [call.status for call in dagreplay.show("j.db").left_out] == ["failed: HTTP 400"]
    assert dagreplay.show("j.db", "0").input == request_body("messages", "bad")
    assert json.loads(cli("show", "j.db", 1, "--json").out)["raw_reply"] == stream.decode()
    assert "system\nBe brief." in cli("show", "j.db", 1).out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("other", {"later": []}),
        ("b1", {"b1": [], "sum": ["b1"]}),
        ("deep", {"deep": [], "a2": ["deep"], "sum": ["a2"]}),
        ("a", {"a1": [], "deep": ["a1"], "a2": ["a1", "deep"]}),
    ],
)
def test_only_replays_a_play_a_branch_or_a_session_with_its_descendants(cli, journal, name, expected):
    trace = dagreplay.load(journal, only=name)
    assert {key: [edge[0] for edge in edges] for key, edges in edges_of(trace).items()} == expected
    assert trace.graph.plays[0].lead.not_before_ns == 0
    with scripted(numbered_replies()) as (url, calls):
        assert cli("run", journal, "--only", name, "--url", url, "--time-scale", 0, "--out", "run").code == 0
    assert {call.id: call.body["messages"][0]["content"][3:-5] for call in calls} == {key: key for key in expected}
    assert dagreplay.verify("run")
    assert dagreplay.load_run("run").manifest.options["only"] == name


def test_only_keeps_each_prompt_and_drops_a_reply_that_is_no_longer_there(cli):
    path = write_trace(row("a", ids=[1]), row("b", edge("a"), ids=[1, 2, 3], reply_tokens=1), row("c", play="q"))
    (request,) = (trace := dagreplay.load(path, only="b")).graph.requests
    assert (request.reply_tokens, trace.graph.prompts.depth[0]) == (0, 3)
    assert dagreplay.simulate(trace).exit_code == 0
    result = cli("simulate", path, "--only", "nothing")
    assert (result.code, "--only nothing names no play" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [('{"b":"\\u00e9","a":[1]}', "same"), ('{"a": [2], "b": "é"}', "different"), ("{", "different")],
)
def test_compare_reads_tool_arguments_as_json(arguments, verdict):
    async def answer(call):
        calls = [{"function": {"name": "ls", "arguments": arguments}}]
        return web.Response(body=event(choices=[{"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}]))

    with dagreplay.Journal("j.db") as journal:
        journal.commit("a", "agent", None, request_body("chat", "hi"), output='[tool call] ls({"a": [1], "b": "é"})')
    with scripted(answer) as (url, _):
        run = dagreplay.run("j.db", "run", url=url)
    assert dagreplay.compare(run).to_dict()["outputs"][0]["verdicts"] == {"a": verdict}
