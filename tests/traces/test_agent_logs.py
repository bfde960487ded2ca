"""Claude Code transcripts and Codex rollouts, as they lie on a user's disk."""

import json
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import MS, write_lines
from tests.traces.by_length import links, shared
from tests.traces.samples import SAMPLES, Rollout, Transcript, stamp

SESSION = "0a1b2c3d-1111-2222-3333-c0ffee123456"


def save(files):
    for name, rows in files.items():
        Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(Path("logs", name), rows)
    return "logs"


def load(files, **options):
    return dagreplay.load(save(files), **options)


def test_a_reply_in_several_rows_is_one_call_from_its_last_input_to_its_last_row():
    log = Transcript().prompt(0).reply(2, "a", 700, 1).result(2.5).reply(3, "a", 700, 80).result(4)
    log.reply(5, "error", 0, model="<synthetic>").reply(9, "b", 900).prompt(60).reply(61, "c", 800)
    trace = load({"s.jsonl": log})
    assert [(r.output_length, r.recorded_ns / MS) for r in trace.graph.requests] == [(80, 3000), (50, 5000), (50, 1000)]
    assert links(trace) == {700: [], 900: [(700, "sequence", 1)], 800: [(900, "sequence", 51)]}
    assert (shared(trace, 700, 900), shared(trace, 900, 800)) == (640, 768)
    assert list(trace.pauses.values()) == ["think", "tool", "think"]


@pytest.mark.parametrize(("logged", "stop", "expected"), [(90, None, 100), (90, "end_turn", 90), (1, "end_turn", 100)])
def test_an_output_count_from_the_start_of_the_stream_is_repaired_and_said_once(cli, logged, stop, expected):
    path = save({"s.jsonl": Transcript().prompt(0).reply(2, "a", 700, logged, text="x" * 400, stop=stop)})
    assert dagreplay.load(path).graph.requests[0].output_length == expected
    result = cli("simulate", path)
    assert (result.out.count("too few output tokens"), result.err) == (expected != logged, "")
    assert cli("convert", path, "--out", "v2.jsonl").err.count("too few output tokens") == (expected != logged)


def parent_and_child(**outcome):
    parent = Transcript(SESSION).prompt(0).reply(2, "a", 700, tool=("t", "Agent")).result(62, **outcome)
    child = Transcript(SESSION, "c").prompt(2.5).reply(30, "c1", 300).result(31).reply(61, "c2", 400)
    return parent.reply(70, "b", 900), child


JOINED = {
    700: [],
    300: [(700, "spawn", 0.5)],
    400: [(300, "sequence", 1)],
    900: [(400, "join", 1), (700, "sequence", 1)],
}


@pytest.mark.parametrize("child_file", [f"{SESSION}/subagents/agent-c.jsonl", "agent-c.jsonl"])
@pytest.mark.parametrize("outcome", [{"agentId": "c", "status": "completed"}, {}])
@pytest.mark.parametrize("named", ["logs", f"logs/{SESSION}.jsonl"])
def test_a_subagent_is_spawned_and_joined_and_the_wait_for_it_is_no_delay(child_file, outcome, named):
    parent, child = parent_and_child(**outcome)
    save({f"{SESSION}.jsonl": parent, child_file: child})
    trace = dagreplay.load(named)
    assert (links(trace), shared(trace, 700, 300)) == (JOINED, 0)
    assert [play.id for play in trace.graph.plays] == ["claude-c0ffee123456"]


def test_subagents_in_the_sessions_own_file_are_told_apart_by_their_chains_of_rows():
    parent = Transcript().prompt(0).reply(2, "a", 700, tool=("t", "Task")).reply(2, "a", 700, tool=("u", "Task"))
    first = Transcript(agent="x").prompt(3).reply(4, "x1", 300).result(5).reply(6, "x2", 400)
    second = Transcript(agent="y").prompt(3).reply(4.5, "y1", 500)
    inline = sorted(({**row, "agentId": None} for row in first + second), key=lambda row: row["timestamp"])
    parent.result(7, "t").result(7, "u").reply(8, "b", 900)
    assert links(load({"s.jsonl": parent[:3] + inline + parent[3:]}))[900] == [
        (400, "join", 1),
        (500, "join", 1),
        (700, "sequence", 1),
    ]


def test_a_background_agent_joins_only_where_its_result_came_in():
    parent = Transcript().prompt(0).reply(2, "a", 700, tool=("t", "Agent"))
    parent.result(2.1, agentId="c", status="async_launched").reply(4, "b", 800).prompt(20).reply(21, "c", 900)
    child = Transcript(agent="c").prompt(2).reply(10, "c1", 300)
    assert "join" not in str(links(load({"s.jsonl": parent, "agent-c.jsonl": child})))
    parent.prompt(22, "<task-notification><task-id>c</task-id>").reply(23, "d", 1000)
    assert links(load({"s.jsonl": parent}))[1000] == [(300, "join", 1), (900, "sequence", 1)]


def test_a_subagent_that_is_set_to_work_again_waits_for_its_parent_each_time():
    parent, child = parent_and_child(agentId="c")
    parent.reply(70, "b", 900, tool=("u", "Agent")).result(81, "u", agentId="c").reply(85, "d", 1000)
    found = links(load({"s.jsonl": parent, "agent-c.jsonl": child.prompt(70.5).reply(80, "c3", 500)}))
    assert found == JOINED | {
        500: [(400, "sequence", 0.5), (900, "spawn", 0.5)],
        1000: [(500, "join", 1), (900, "sequence", 1)],
    }


def test_a_subagent_of_a_subagent_has_that_one_as_its_parent():
    parent, _ = parent_and_child(agentId="c")
    child = Transcript(SESSION, "c").prompt(3).reply(4, "c1", 300, tool=("v", "Agent")).result(9, "v", agentId="a")
    grandchild = Transcript(SESSION, "a").prompt(5).reply(8, "g", 100)
    found = links(load({"s.jsonl": parent, "agent-a.jsonl": grandchild, "agent-c.jsonl": child.reply(10, "c2", 400)}))
    assert (found[100], found[400]) == ([(300, "spawn", 1)], [(100, "join", 1), (300, "sequence", 1)])


def test_the_summary_says_when_a_subagents_file_is_missing():
    assert "no calls for 1 subagent" in load({"s.jsonl": parent_and_child(agentId="c")[0]}).doubts[0]


def test_a_compaction_reads_the_whole_history_and_leaves_only_what_was_cached():
    parent = Transcript().prompt(0).reply(2, "a", 6400)
    compactor = Transcript(agent="acompact-1", after=parent.last).prompt(10).reply(40, "k", 6000, cached=64)
    parent.row("system", 41, subtype="compact_boundary").prompt(41, isCompactSummary=True).reply(45, "b", 4000, 9, 700)
    trace = load({"s.jsonl": parent, "s/subagents/agent-acompact-1.jsonl": compactor})
    assert (shared(trace, 6400, 6000), shared(trace, 6400, 4000)) == (5952, 640)
    assert links(trace) == {6400: [], 6000: [(6400, "spawn", 8)], 4000: [(6000, "join", 1), (6400, "sequence", 1)]}


@pytest.mark.parametrize("resumed_file", ["a.jsonl", "z.jsonl"])
@pytest.mark.parametrize("copied_from", [0, 2, 4])
def test_a_resumed_session_goes_on_in_its_play_and_its_copied_calls_count_once(resumed_file, copied_from):
    original = Transcript("old").prompt(0).reply(2, "a", 700).prompt(5).reply(6, "b", 800)
    copies = [{**row, "sessionId": "new"} for row in original[copied_from:]]
    resumed = copies + Transcript("new", after=original.last).prompt(106).reply(108, "c", 900)
    trace = load({"m.jsonl": original, resumed_file: resumed}, plays=1)
    assert links(trace) == {700: [], 800: [(700, "sequence", 3)], 900: [(800, "sequence", 100)]}
    assert shared(trace, 800, 900) == 768


def test_two_sessions_that_go_on_from_one_call_are_a_fork():
    original = Transcript("old").prompt(0).reply(2, "a", 700)
    fork = original + Transcript("new", after=original.last).prompt(50).reply(51, "c", 900)
    trace = load({"a.jsonl": fork, "b.jsonl": original.prompt(5).reply(6, "b", 800)})
    assert (links(trace)[900], shared(trace, 800, 900)) == ([(700, "spawn", 48)], 640)


def test_a_forked_subagent_shares_its_parents_history():
    parent = Transcript().prompt(0).reply(2, "a", 700)
    pointer = {"type": "fork-context-ref", "agentId": "c", "parentLastUuid": parent.last}
    trace = load({"s.jsonl": parent, "agent-c.jsonl": [pointer, *Transcript(agent="c").prompt(3).reply(4, "c", 900)]})
    assert (links(trace)[900], shared(trace, 700, 900)) == ([(700, "spawn", 1)], 640)


def test_codex_counts_each_change_of_its_totals_once_and_resets_sharing_at_a_compaction():
    log = Rollout().prompt(1).row(1.5, "event_msg", type="token_count", info=None).item(2, "reasoning").item(3)
    log.result(4).counts(4, 6400)
    log.append({**log[-1], "timestamp": stamp(5)})
    log.item(6).prompt(20).reply(22, 6000).row(23, "compacted", message="secret").reply(25, 4000, cached=700)
    trace = load({"rollout.jsonl": log})
    assert links(trace) == {6400: [], 6000: [(6400, "sequence", 17)], 4000: [(6000, "sequence", 1)]}
    assert [request.recorded_ns / MS for request in trace.graph.requests] == [2000, 2000, 2000]
    assert (shared(trace, 6400, 6000), shared(trace, 6000, 4000)) == (5952, 640)


def test_codex_items_that_are_logged_after_their_counts_do_not_shift_the_next_call():
    log = Rollout().prompt(1).counts(3, 700).item(8).result(8).counts(10, 800).item(11).result(11).counts(14, 900)
    assert [request.recorded_ns / MS for request in load({"rollout.jsonl": log}).graph.requests] == [2000, 2000, 3000]


def codex_child(parent, **meta):
    child = Rollout("child", 6, **meta)
    if "forked_from_id" in meta:
        child += [{**row, "timestamp": stamp(6.01)} for row in parent]
        child.totals = parent.totals
    return child.prompt(6.5).reply(20, 850)


@pytest.mark.parametrize(
    ("meta", "shared_tokens"),
    [
        ({"parent_thread_id": "t", "forked_from_id": "t"}, 768),
        ({"source": {"subagent": {"thread_spawn": {"parent_thread_id": "t"}}}}, 0),
    ],
)
def test_a_codex_subagent_joins_its_parent_and_its_copy_of_the_history_is_dropped(meta, shared_tokens):
    parent = Rollout().prompt(1).reply(3, 700).result(4).reply(6, 800, name="spawn_agent")
    child = codex_child(parent, **meta)
    trace = load({"02/rollout-a.jsonl": child, "01/rollout-b.jsonl": parent.result(21).reply(23, 900)})
    found = links(trace)
    assert (len(trace.graph.requests), len(trace.doubts), shared(trace, 800, 850)) == (4, 1, shared_tokens)
    assert (found[850], found[900]) == ([(800, "spawn", 0.5)], [(800, "sequence", 1), (850, "join", 1)])


def test_a_codex_fork_without_its_origin_still_drops_the_copy():
    child = codex_child(Rollout().prompt(1).reply(3, 700).result(4).reply(6, 800), forked_from_id="t")
    assert links(load({"rollout.jsonl": child})) == {850: []}


@pytest.mark.parametrize("kind", ["claude code", "codex"])
@pytest.mark.parametrize("tail", [b"{", b'{"type":"assistant","message":{"content":"caf\xc3', b"\0\0\0"])
def test_a_last_line_that_is_still_being_written_does_no_harm(kind, tail):
    clean = links(load({"log.jsonl": SAMPLES[kind]}))
    with Path("logs/log.jsonl").open("ab") as file:
        file.write(tail)
    assert links(dagreplay.load("logs")) == clean


def test_a_last_line_that_is_whole_but_wrong_is_refused():
    with Path(save({"log.jsonl": SAMPLES["codex"]}), "log.jsonl").open("a") as file:
        file.write('{"type":"event_msg",}\n')
    with pytest.raises(dagreplay.InputError, match=r"log\.jsonl:9: .*trailing comma"):
        dagreplay.load("logs")


def test_half_an_emoji_and_rows_of_unknown_kinds_do_no_harm():
    log = Transcript().prompt(0, "cut \ud83d").row("new-kind", 1, message=[1], data="x").reply(2, "a", 700)
    assert links(load({"s.jsonl": [{"type": "unheard-of"}, *log]})) == {700: []}


def agents_home():
    parent, child = parent_and_child(agentId="c")
    project = "ottoline/projects/-home-ottoline-secret-project"
    return {
        f"{project}/{SESSION}.jsonl": parent,
        f"{project}/{SESSION}/subagents/agent-c.jsonl": child,
        f"{project}/{SESSION}/subagents/agent-c.meta.json": [{"agentType": "Explore"}],
        f"{project}/{SESSION}/tool-results/secret.json": SAMPLES["weka"],
        f"{project}/sessions-index.json": [{"version": 1, "entries": []}],
        f"{project}/empty.jsonl": [],
        f"{project}/summary.jsonl": [{"type": "summary", "summary": "secret", "leafUuid": "x"}],
        f"{project}/named.jsonl": Transcript("secret-name").prompt(3).reply(4, "n", 50, model="/home/ottoline/q.gguf"),
        "ottoline/file-history/secret.jsonl": SAMPLES["mooncake"],
        "ottoline/history.jsonl": [{"display": "secret", "timestamp": 1, "sessionId": SESSION}],
        "ottoline/sessions/2026/rollout-secret.jsonl": SAMPLES["codex"],
    }


def test_only_the_logs_in_an_agents_folder_are_read():
    trace = load(agents_home())
    assert [len(play.requests) for play in trace.graph.plays] == [4, 2, 1]
    assert {request.model for request in trace.graph.requests} == {"m", "q.gguf"}


def test_a_log_that_cannot_be_read_does_not_vanish():
    Path(save({"s.jsonl": SAMPLES["claude code"]}), "old.jsonl.gz").write_bytes(b"\x1f\x8b\x08")
    with pytest.raises(dagreplay.InputError, match=r"old\.jsonl\.gz: the gzip data is cut off"):
        dagreplay.load("logs")


def test_no_text_path_or_user_name_reaches_any_output(cli):
    save(agents_home() | {"ottoline/projects/secret/bad.jsonl": Transcript("bad").row("assistant", 0).prompt(1)})
    for command in ("simulate --out out/run", "convert --out out/v2.jsonl", "sweep --vary lanes=1 --out out/sweep"):
        name, *flags = command.split()
        result = cli(name, "logs/ottoline", "--skip-invalid", *flags)
        assert (result.code, result.err.count("secret/bad.jsonl:1: ")) == (0, 1)
    written = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file()).decode()
    assert "left out 1 invalid play" in written
    assert [word for word in ("ottoline", "secret", "logs/", SESSION) if word in written] == []


@pytest.mark.parametrize(
    "log",
    [
        lambda n: Transcript(f"s{n}").prompt(n).reply(n + 1, f"m{n}", 100 + n),
        lambda n: Rollout(f"t{n}", n).prompt(n).reply(n + 1, 100 + n),
    ],
)
def test_the_first_plays_are_the_earliest_and_later_files_are_not_read_through(cli, log):
    save({f"{9 - n}.jsonl": log(n) for n in range(5)})
    with Path("logs/5.jsonl").open("a") as file:
        file.write("damaged\n" + json.dumps(log(4)[-1]) + "\n")
    assert list(links(dagreplay.load("logs", plays=2))) == [100, 101]
    refusal = cli("inspect", "logs")
    assert (refusal.code, "logs/5.jsonl:" in refusal.err, "--skip-invalid" in refusal.err) == (2, True, True)
    assert list(links(dagreplay.load("logs", skip_invalid=True))) == [100, 101, 102, 103]


def test_a_small_log_cannot_ask_for_more_blocks_than_the_limit(monkeypatch):
    monkeypatch.setattr("graphcore.tree_builder.MAX_BLOCKS", 1000)
    with pytest.raises(dagreplay.InputError, match="over 1,000 distinct blocks"):
        load({"s.jsonl": Transcript().prompt(0).reply(1, "a", 100).reply(2, "b", 70_000)})


@pytest.mark.parametrize("command", ["report run", "report sweep", "export run --to csv", "calibrate run"])
@pytest.mark.parametrize("kind", ["claude code", "weka"])
def test_nothing_that_is_made_from_a_run_replaces_a_file_that_the_run_read(cli, command, kind):
    Path("logs").mkdir()
    log = write_lines("logs/s.jsonl", SAMPLES[kind])
    before = log.read_bytes()
    if "sweep" in command:
        dagreplay.sweep("logs", "sweep", server="fixed", vary={"lanes": [1]}, jobs=1)
    dagreplay.simulate("logs", "run")
    result = cli(*command.split(), "--out", log, "--overwrite")
    assert (result.code, "never replaced" in result.err, log.read_bytes()) == (2, True, before)


def test_the_logs_of_two_agents_keep_their_times_among_one_another():
    claude = {f"{at}.jsonl": Transcript(f"s{at}").prompt(at).reply(at + 1, f"m{at}", 100 + at) for at in (10, 70)}
    trace = load(claude | {"codex.jsonl": Rollout(at_s=40).prompt(40).reply(41, 140)})
    assert [(r.input_length, r.not_before_ns / MS) for r in trace.graph.requests] == [
        (110, 0),
        (140, 30e3),
        (170, 60e3),
    ]
    assert list(trace.graph.prompts.depth) == [2, 3, 3]


def test_plain_strings_among_a_messages_blocks_are_text():
    log = Transcript().prompt(0, ["secret"]).reply(2, "a", 700, 1, stop=None)
    log[-1]["message"]["content"] = ["x" * 40]
    assert load({"s.jsonl": log}).graph.requests[0].output_length == 10
