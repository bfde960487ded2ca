"""No input and no file of the user's is replaced, no damage goes unseen, and no credential is stored."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from aiohttp import web

import dagreplay
from benchmarks.servers import referee
from tests.support.processes import COMMAND, line_count, linux_only, started, wait_until
from tests.support.scripted import exact, scripted
from tests.support.traces import DATA, FIXTURE, edge, read_lines, row, write_lines, write_trace

HELLO = [{"role": "user", "content": "hi"}]


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("graph.jsonl", ("simulate", "out/graph.jsonl")),
        ("run.json", ("simulate", FIXTURE)),
        ("sweep.csv", ("sweep", FIXTURE, "--vary", "lanes=1,2")),
        ("trace.jsonl", ("demo",)),
    ],
)
def test_a_users_file_in_the_output_folder_is_never_replaced(cli, name, command):
    Path("out").mkdir()
    shutil.copy(FIXTURE, Path("out", name))
    before = contents()
    result = cli(*command, "--out", "out", "--overwrite")
    assert (result.code, "never replaced" in result.err, contents()) == (2, True, before)


@pytest.mark.parametrize(
    "command",
    [
        "convert agent.db --out agent.db",
        "convert traces --out traces/a.jsonl",
        "convert traces/a.jsonl --out link.jsonl",
        "convert traces/a.jsonl --out agent.db",
        "export run --to csv --out run/records.jsonl",
        "report run --out run/run.json",
        "export run --to csv --out traces/a.jsonl",
        "calibrate run --server base.toml --out base.toml",
    ],
)
def test_an_output_is_never_an_input_a_run_or_a_recording(cli, command):
    Path("traces").mkdir()
    dagreplay.convert(dagreplay.example_trace(4), "traces/a.jsonl")
    Path("link.jsonl").symlink_to("traces/a.jsonl")
    Path("base.toml").write_text("[step]\nbase_ms = 5\n")
    dagreplay.simulate("traces/a.jsonl", "run")
    with dagreplay.Journal("agent.db") as journal:
        journal.commit("a", "agent", None, {"messages": HELLO})
    before = contents()
    result = cli(*command.split(), "--overwrite")
    assert (result.code, "never replaced" in result.err, contents()) == (2, True, before)


def waiting_run(url, **options):
    trace = write_trace(row("done"), row("later", edge("done", 600_000)))
    return started("run", trace, "--out", "run", "--url", url, **options)


@linux_only
def test_a_folder_that_is_being_written_is_refused_and_sighup_completes_it(cli):
    with referee() as server, waiting_run(server.url) as process:
        wait_until(lambda: line_count("run/records.jsonl"))
        second = cli("simulate", FIXTURE, "--out", "run", "--overwrite")
        assert (second.code, "being written by another run" in second.err) == (2, True)
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 129
    assert (bool(dagreplay.verify("run")), dagreplay.load_run("run").counts["requests"]) == (True, 2)


@linux_only
@pytest.mark.parametrize(("under_nohup", "code"), [(False, 129), (True, 143)])
def test_sighup_stops_a_run_unless_it_is_under_nohup(under_nohup, code):
    def handle_as_the_shell_would():
        signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else signal.SIG_DFL)

    with referee() as server, waiting_run(server.url, preexec_fn=handle_as_the_shell_would) as process:
        wait_until(lambda: line_count("run/records.jsonl"))
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == code
    assert dagreplay.verify("run")


@linux_only
def test_a_signal_stops_a_run_whichever_thread_it_reaches():
    with referee() as server, waiting_run(server.url) as process:
        wait_until(lambda: line_count("run/records.jsonl"))
        newest_thread = max(int(task.name) for task in Path(f"/proc/{process.pid}/task").iterdir())
        os.kill(newest_thread, signal.SIGTERM)
        assert process.wait(60) == 143


def test_what_was_made_from_a_run_goes_with_it_and_the_users_files_stay():
    other, run = dagreplay.simulate(FIXTURE, "other"), dagreplay.simulate(FIXTURE, "run")
    for to in ("csv", "parquet", "perfetto", "aiperf"):
        dagreplay.export(run, to)
    dagreplay.report(other, run)
    Path("run/report.html").write_text("my own page")
    dagreplay.simulate(FIXTURE, "run", overwrite=True)
    assert names_in("run") == names_in("other") | {"report.html"}


def edit_manifest(change):
    manifest = json.loads(Path("run/run.json").read_text())
    change(manifest)
    Path("run/run.json").write_text(json.dumps(manifest))


def edit_records(change):
    write_lines("run/records.jsonl", change(read_lines("run/records.jsonl")))


DAMAGE = {
    "emptied": lambda: edit_records(lambda records: []),
    "halved": lambda: edit_records(lambda records: records[: len(records) // 2]),
    "doubled": lambda: edit_records(lambda records: records * 2),
    "usage": lambda: edit_records(lambda records: [{**records[0], "usage_prompt_tokens": 999}, *records[1:]]),
    "metrics": lambda: edit_manifest(lambda manifest: manifest["metrics"]["ttft_ms"].update(p99=0.5)),
    "graph": lambda: Path("run/graph.jsonl").write_text(""),
    "null metrics": lambda: edit_manifest(lambda manifest: manifest.update(metrics=None)),
    "no metrics": lambda: edit_manifest(lambda manifest: manifest.update(metrics={})),
}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_every_reader_notices_a_damaged_folder(cli, damage, released):
    shutil.copytree(DATA / "format-1/run", "run") if released else dagreplay.simulate(FIXTURE, "run")
    DAMAGE[damage]()
    for command in ("report run", "explain run", "compare run run", "export run --to csv", "calibrate run"):
        result = cli(*command.split())
        assert (result.code, "damaged" in result.err) == (2, True), command
    assert cli("verify", "run").code != 0


def test_an_edited_sweep_is_noticed(cli):
    dagreplay.sweep(FIXTURE, "sweep", vary={"lanes": [1]}, jobs=1)
    (point,) = read_lines("sweep/points.jsonl")
    write_lines("sweep/points.jsonl", [point])
    assert cli("report", "sweep").code == 0
    write_lines("sweep/points.jsonl", [point | {"row": point["row"] | {"requests_per_s": 999}}])
    assert "damaged" in cli("report", "sweep").err


def test_a_folder_that_was_only_saved_another_way_is_whole():
    dagreplay.simulate(FIXTURE, "run")
    edit_records(lambda records: records[::-1])
    edit_manifest(lambda manifest: None)
    assert dagreplay.verify(dagreplay.load_run("run"))


def test_a_released_folder_keeps_its_figures():
    stored = json.loads((DATA / "format-1/run/run.json").read_text())
    run = dagreplay.load_run(DATA / "format-1/run")
    assert run.counts.items() >= stored["counts"].items()
    for name, value in stored["metrics"].items():
        assert run.metrics[name].items() >= value.items() if isinstance(value, dict) else run.metrics[name] == value


CREDENTIALS = {
    "api_key": "secret-1",
    "aws_secret_access_key": "secret-2",
    "extra_headers": {"Authorization": "Bearer secret-3", "Ocp-Apim-Subscription-Key": "secret-4", "X-Team": "kept"},
    "data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": "secret-5"}}}],
    "openai_key": "secret-8",
    "gateway": {"headers": [["Authorization", "secret-9"], {"name": "api-key", "value": "secret-10"}]},
    "fallbacks": [{"databricks_token": "secret-11", "urls": ["https://me:secret-12@example.test"]}],
    "litellm": {"accessToken": "secret-6", "api_base": "https://me:secret-7@example.test/v1"},
}
HARMLESS = {"prompt_cache_key": "kept", "eos_token": "kept", "temperature": 0.5}


def test_no_credential_in_the_extra_body_is_stored_or_shown(cli):
    async def echo(call):
        return web.Response(status=400, body=call.raw[call.raw.index(b"api_key") :]) if call.id else await exact(call)

    with scripted(echo) as (url, calls):
        dagreplay.run(FIXTURE, "a", url=url, extra_body=CREDENTIALS | HARMLESS, time_scale=0)
        assert calls[-1].body.items() >= CREDENTIALS.items()
        dagreplay.run(FIXTURE, "b", url=url, time_scale=0)
    dagreplay.report("a", "b")
    shown = cli("compare", "a", "b").out
    assert "secret-" not in shown
    assert not [path for path, content in contents().items() if b"secret-" in content]
    assert dagreplay.load_run("a").manifest.options["extra_body"].items() >= HARMLESS.items()


@pytest.mark.parametrize("through_the_proxy", [False, True])
def test_no_credential_reaches_a_journal_and_messages_and_tools_are_untouched(through_the_proxy):
    tools = [{"function": {"name": "log_in", "parameters": {"properties": {"password": {"type": "string"}}}}}]
    inputs = {"messages": [{**HELLO[0], "api_key": "quoted"}], "tools": tools, "max_tokens": 1, **HARMLESS}
    if through_the_proxy:
        with scripted() as (url, calls), dagreplay.record(url, "agent.db") as proxy:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"{proxy.url}/v1/chat/completions", json.dumps(inputs | CREDENTIALS).encode()).read()
        assert calls[0].body == inputs | CREDENTIALS
    else:
        with dagreplay.Journal("agent.db") as journal:
            journal.commit("a", "agent", None, inputs | CREDENTIALS)
            remote_tool = {"type": "mcp", "authorization": "secret-13", "headers": {"X-Api-Key": "secret-14"}}
            journal.commit("b", "agent", None, {"messages": HELLO, "tools": [*tools, remote_tool]})
        assert json.loads(dagreplay.load("agent.db").graph.recorded["b"].body())["tools"][0] == tools[0]
    assert not [path for path, content in contents().items() if b"secret-" in content]
    call, *_ = dagreplay.load("agent.db").graph.recorded.values()
    stored = json.loads(call.body())
    assert (stored.items() >= inputs.items(), stored["extra_headers"]) == (True, {"X-Team": "kept"})


def test_no_chart_offers_to_upload_itself():
    run = dagreplay.simulate(FIXTURE, "run")
    assert "showSendToCloud: false" in dagreplay.report(run).read_text(encoding="utf-8")
    assert "sendChartToCloud" in run.plot("load").layout.template.layout.modebar.remove


def run_script(name, text):
    Path(name).write_text(text)
    return subprocess.run([sys.executable, name], capture_output=True, text=True, check=False)


def test_a_script_named_like_our_packages_works():
    Path("live.py").write_text("raise SystemExit('the wrong live')")
    script = """import dagreplay
trace = dagreplay.example_trace(2, turns=2).transform(token_scale=0.01, time_scale=0)
assert dagreplay.sweep(trace, vary={"lanes": [1]}).exit_code == 0
with dagreplay.serve("fixed") as server:
    assert dagreplay.run(trace, url=server.url, workers=2).exit_code == 0
"""
    result = run_script("sim.py", script)
    assert result.returncode == 0, result.stderr


def test_a_true_clash_of_names_is_one_line_that_names_the_file():
    Path("live.py").write_text("")
    last_line = run_script("mine.py", "import live, dagreplay\ndagreplay.run").stderr.splitlines()[-1]
    assert f"{Path('live.py').resolve()} was imported as 'live'" in last_line


@linux_only
@pytest.mark.parametrize("command", ["export run --to parquet", "export run --to csv", "report run"])
def test_a_file_that_cannot_be_written_is_named(command):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    dagreplay.simulate(FIXTURE, "run")
    with started(*command.split(), preexec_fn=limit_file_size) as process:
        (line,) = process.stderr.readlines()
        assert (process.wait(), line.startswith("error: run/re"), "too large" in line) == (1, True, True)
    assert len(names_in("run")) == 5


@linux_only
@pytest.mark.parametrize(("redirect", "code"), [(">&-", 0), ("2>&-", 0), (">/dev/full", 1)])
def test_a_closed_or_full_output_is_no_traceback(redirect, code):
    command = f"{' '.join(COMMAND)} simulate {FIXTURE} --out run {redirect}"
    result = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    assert (result.returncode, "Traceback" in result.stderr, "Exception" in result.stderr) == (code, False, False)
    assert dagreplay.verify("run")


def test_a_folder_of_traces_may_hold_its_own_results():
    shutil.copy(FIXTURE, "trace.jsonl")
    dagreplay.simulate(".")
    dagreplay.sweep(".", vary={"lanes": [1]}, jobs=1)
    assert dagreplay.simulate(".").counts["requests"] == 9


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_sweep_over_no_number_is_refused(cli, value):
    result = cli("sweep", FIXTURE, "--vary", f"time_scale=1,{value}")
    assert (result.code, "finite" in result.err) == (2, True)
