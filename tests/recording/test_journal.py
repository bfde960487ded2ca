import json
import multiprocessing
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import dagreplay
from dagreplay import Dependency, Journal
from tests.support.processes import linux_only, wait_until
from tests.support.traces import DATA, MS, edges_of, write_lines


def chat(*texts, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text} for text in texts], **fields}


def bodies(path):
    return {branch: json.loads(call.body()) for branch, call in dagreplay.load(path).graph.recorded.items()}


def test_a_commit_is_a_copy_that_keeps_every_field_in_order():
    inputs = chat("caf\u00e9 \u2028", tools=[{"z": 1, "a": 2}], temperature=0.5)
    expected = json.dumps(inputs)
    with Journal("j.db") as journal:
        journal.commit("one", "agent", None, inputs)
        journal.commit("plain", "agent", None, {"prompt": "x" * 3000})
        inputs["messages"][0]["content"] = "changed"
        assert json.dumps(bodies(journal)["one"]) == expected
    assert bodies("j.db")["plain"] == {"prompt": "x" * 3000}
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in Path().iterdir()] == [("j.db", 0o600)]


def test_times_and_dependencies_become_edges():
    with Journal("j.db") as journal:
        journal.commit(
            "plan", "boss", None, chat("a"), started_s=100, ended_s=102, prompt_tokens=40, completion_tokens=3
        )
        journal.commit("early", "helper", "boss", chat("b"), started_s=101, ended_s=105)
        journal.commit("sum", "boss", None, chat("a", "c"), started_s=106, ended_s=107, after=["early"])
        journal.commit("last", "other", None, chat("d"), after=[Dependency("sum", "spawn", delay_ms=7)])
        journal.reclaim("boss")
    trace = dagreplay.load("j.db")
    assert edges_of(trace) == {
        "plan": [],
        "early": [("plan", "spawn", "dispatch", 1000)],
        "sum": [("early", "join", "completion", 1000), ("plan", "sequence", "completion", 1000)],
        "last": [("sum", "spawn", "completion", 7)],
    }
    plan, early = trace.graph.requests[:2]
    assert (plan.input_length, plan.recorded_ns, plan.frozen.lengths_estimated, early.frozen.parent_truncated) == (
        40,
        2000 * MS,
        False,
        True,
    )


@pytest.mark.parametrize(
    ("branch", "inputs", "cause"),
    [
        ("one", chat("b"), "already committed"),
        ("two", chat(), "is empty"),
        ("two", chat(object()), "not JSON"),
        ("", chat("b"), "non-empty"),
        ("two", {"input": "b"}, "its endpoint is not given"),
    ],
)
def test_a_bad_commit_is_refused_and_leaves_the_journal_as_it_was(branch, inputs, cause):
    with Journal("j.db") as journal:
        journal.commit("one", "agent", None, chat("a"))
        with pytest.raises(dagreplay.InputError, match=cause):
            journal.commit(branch, "agent", None, inputs)
        journal.commit("three", "agent", None, chat("c"))
    assert bodies("j.db") == {"one": chat("a"), "three": chat("c")}


def test_a_child_is_spawned_by_the_call_that_started_before_it_whatever_the_order_of_commits():
    with Journal("j.db") as journal:
        journal.commit("first", "boss", None, chat("a"), started_s=0, ended_s=1)
        journal.commit("second", "boss", None, chat("b"), started_s=8, ended_s=9)
        journal.commit("child", "helper", "boss", chat("c"), started_s=1.5, ended_s=10)
    assert edges_of(dagreplay.load("j.db"))["child"] == [("first", "spawn", "completion", 500)]


def test_commits_reach_the_file_itself_while_it_is_still_open():
    with Journal("j.db") as journal:
        journal.commit("one", "agent", None, chat("needle"))
        wait_until(lambda: b"needle" in Path("j.db").read_bytes())


def test_a_long_conversation_grows_linearly():
    texts = [f"{turn} " + "words " * 100 for turn in range(500)]
    with Journal("j.db") as journal:
        for turn in range(500):
            journal.commit(str(turn), "agent", None, chat(*texts[: turn + 1]))
    assert Path("j.db").stat().st_size < 2.5 * sum(map(len, texts))
    assert json.loads(dagreplay.load("j.db").graph.recorded["499"].body()) == chat(*texts)


@pytest.mark.parametrize(
    "damage", ["one byte", "DELETE FROM blobs WHERE id = 3 + 1", "UPDATE log SET last_link = 2 WHERE branch = 'two'"]
)
def test_a_damaged_snapshot_is_found_when_read(damage):
    with Journal("j.db") as journal:
        journal.commit("one", "boss", None, chat("first"))
        journal.commit("two", "helper", "boss", chat("first", "never tell"))
    if damage == "one byte":
        Path("j.db").write_bytes(Path("j.db").read_bytes().replace(b"never tell", b"never sell"))
    else:
        with closing(sqlite3.connect("j.db")) as database, database:
            database.execute(damage)
    with pytest.raises(dagreplay.UnreplayableBranchError) as caught:
        dagreplay.load("j.db")
    assert list(caught.value.branches) == ["two"]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 3", "format version 3"), ("PRAGMA application_id = 0", "not a dagreplay journal")],
)
def test_another_version_or_another_database_is_left_alone(statement, cause):
    Journal("j.db").close()
    with closing(sqlite3.connect("j.db")) as database:
        database.execute(statement)
    for use in (Journal, dagreplay.load):
        with pytest.raises(dagreplay.InputError, match=cause):
            use("j.db")


def test_a_format_1_journal_is_unchanged_by_reading_and_migrated_by_writing():
    shutil.copy(original := next((DATA / "format-1").glob("*.db")), "j.db")
    before = dagreplay.load("j.db").graph.recorded
    assert [call.id for call in dagreplay.show("j.db").calls] == list(before)
    assert Path("j.db").read_bytes() == original.read_bytes()
    with Journal("j.db") as journal:
        journal.commit("new", "other", None, {"input": "hi"}, endpoint="responses")
        journal.commit("copy", "third", None, json.loads(before["second"].body()))
    after = dagreplay.load("j.db").graph.recorded
    assert {name: (after[name].body(), after[name].digest) for name in before} == {
        name: (call.body(), call.digest) for name, call in before.items()
    }
    assert (after["new"].body(), after["copy"].digest) == (b'{"input":"hi"}', before["second"].digest)


def test_no_checkpoint_runs_beside_another_writer():
    """That race is what loses commits on SQLite before 3.51.3."""

    def is_in_the_file_itself():
        search = (
            "import sys; sys.exit(b'needle' not in open('j.db', 'rb').read())"  # Our own open would drop the locks.
        )
        return not subprocess.run([sys.executable, "-S", "-c", search], check=False).returncode

    with Journal("j.db") as journal, closing(sqlite3.connect("j.db", isolation_level=None)) as other:
        journal.commit("one", "agent", None, chat("needle" * 10**6))  # More than SQLite would checkpoint by itself.
        other.execute("BEGIN IMMEDIATE")
        time.sleep(1.3)
        assert not is_in_the_file_itself()
        other.execute("ROLLBACK")
        wait_until(is_in_the_file_itself)


@pytest.mark.parametrize("source", ["journal", "branch log"])
def test_a_declared_turn_that_repeats_the_reply_says_how_much_of_it(source):
    first, reply = chat("Plan the review."), {"role": "assistant", "content": "word " * 40}
    inputs = {
        "one": first,
        "two": {**first, "messages": [*first["messages"], reply]},
        "three": chat("Other.", "x" * 900),
    }
    if source == "journal":
        with Journal(path := "j.db") as journal:
            for name, body in inputs.items():
                journal.commit(name, "agent", None, body, output=reply["content"])
    else:
        common = {"event": "commit", "agent_id": "agent", "commit_logical_time": 0, "output": reply["content"]}
        rows = [{**common, "branch_id": name, "frozen_input_snapshot": body} for name, body in inputs.items()]
        path = write_lines("log.jsonl", rows)
    for trace in (path, dagreplay.convert(path, "shape.jsonl")):
        assert [request.reply_tokens for request in dagreplay.load(trace).graph.requests] == [0, 50, 0]


def test_a_limit_far_above_any_reply_is_not_taken_for_its_length():
    with Journal("j.db") as journal:
        journal.commit("one", "agent", None, chat("a", max_tokens=128_000))
    assert dagreplay.load("j.db").graph.requests[0].output_length == 1024


def commit_many(journal, agent):
    for turn in range(40):
        journal.commit(f"{agent}:{turn}", agent, None, chat("shared", f"{agent} {turn}"))


def write_together(start_method):
    with (
        Journal("j.db") as journal,
        ProcessPoolExecutor(2, multiprocessing.get_context(start_method)) as processes,
        ThreadPoolExecutor(2) as threads,
    ):
        work = [
            pool.submit(commit_many, journal, f"agent{n}")
            for n, pool in enumerate([processes, processes, threads, threads])
        ]
        for item in work:
            item.result()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_threads_and_processes_write_together(start_method):
    # From a fresh process, since a fork of this one would inherit other tests' native objects.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(write_together, start_method).result()
    assert bodies("j.db") == {
        f"agent{n}:{turn}": chat("shared", f"agent{n} {turn}") for n in range(4) for turn in range(40)
    }


KILLED_WRITERS = """
import itertools, os, random, signal, sys, time
from dagreplay import Journal
chance = random.Random(5)
for life in range(100):
    if not (pid := os.fork()):
        journal = Journal("j.db")
        for turn in itertools.count():
            name = f"{life}:{turn}"
            journal.commit(name, "agent", None, {"messages": [{"content": "shared"}, {"content": name * 500}]})
            os.write(1, f"{name}\\n".encode())
    time.sleep(chance.uniform(0, 0.02 if life % 10 else 0.15))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
"""


@linux_only
def test_a_writer_killed_at_random_moments_loses_no_commit_that_returned():
    returned = subprocess.run(
        [sys.executable, "-c", KILLED_WRITERS], capture_output=True, text=True, check=True
    ).stdout.split()
    stored = bodies("j.db")
    assert len(returned) > 100
    assert set(returned) <= stored.keys()
    assert all(body["messages"][1]["content"] == name * 500 for name, body in stored.items())


def test_histories_of_one_shape_that_differ_in_any_entry_are_each_stored_whole():
    texts = ["aaaaaa", "aaaaaab", "aaaaba", "baaaba", "baa", "baaaba", "baaa"]
    bodies = [{"messages": [{"role": "user", "content": letter} for letter in text]} for text in texts]
    with dagreplay.Journal("j.db") as journal:
        for number, body in enumerate(bodies):
            journal.commit(str(number), "agent", None, body)
    assert [dagreplay.show("j.db", str(number)).input for number in range(len(bodies))] == bodies
