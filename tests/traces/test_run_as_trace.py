import shutil
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import DATA, FIXTURE, records_of, synthetic, write_lines
from tests.traces.results import Timed, aiperf, saved
from tests.traces.samples import SAMPLES

TWO_SECONDS = {"server": "fixed", "settings": {"ttft_ms": 2000, "itl_ms": 0}}


def starts_s(run):
    return sorted((at - run.manifest.origin_perf_ns) / 1e9 for at in run.records["start_perf_ns"])


@pytest.mark.parametrize(
    "options", [{}, {"lanes": 2}, {"lanes": 3, "duration_s": 4}, {"time_scale": 0.5, "repeat": 2, "floors": "roots"}]
)
def test_a_folder_replays_its_own_load_without_its_trace_and_applies_no_option_twice(options):
    first = dagreplay.simulate(trace := synthetic("agents --plays 4"), "first", **options)
    Path(trace).unlink()
    second = dagreplay.simulate("first", "second")
    assert (records_of("second"), second.manifest.options) == (records_of("first"), first.manifest.options)


def test_options_that_are_given_win_and_add_to_the_folders():
    dagreplay.simulate(synthetic("chains --plays 6 --turns 2"), "first", lanes=2, time_scale=0.5)
    options = (again := dagreplay.simulate("first", lanes=3, plays=4, time_scale=0.5)).manifest.options
    assert (options["lanes"], options["time_scale"], again.counts["ok"]) == (3, 0.25, 8)


@pytest.mark.parametrize(("clients", "expected_s"), [("aab", [0, 0.25, 2.5]), ("   ", [0, 0.25, 1.5])])
def test_a_client_waits_for_a_slower_server_and_a_request_without_one_keeps_its_start(clients, expected_s):
    rows = (f"{start},{start + 1},9,1,{client}\n" for start, client in zip((0, 1.5, 0.25), clients, strict=True))
    dagreplay.import_run(saved("start_s,end_s,input_tokens,output_tokens,client\n" + "".join(rows)), "run")
    assert starts_s(dagreplay.simulate("run", **TWO_SECONDS)) == expected_s


def test_a_closed_loop_that_was_found_from_the_times_stays_closed():
    requests = [Timed(1.01 * n, 0.1, 1.01 * n + 1, 9, 2) for n in range(3) for _ in range(2)]
    run = dagreplay.import_run(saved(aiperf(requests)))
    predicted = dagreplay.simulate(run, **TWO_SECONDS)
    assert starts_s(predicted) == pytest.approx([0, 0, 2.01, 2.01, 4.02, 4.02])
    assert run.manifest.cautions == predicted.manifest.cautions == []


def test_every_command_that_takes_a_trace_takes_a_folder(cli):
    dagreplay.import_run(saved(aiperf([Timed(0.01 * n, 0.001, 0.01 * n + 0.005, 40, 2) for n in range(4)])), "run")
    with dagreplay.serve("fixed", settings={"ttft_ms": 0, "itl_ms": 0}) as server:
        for command in (
            "inspect run",
            "convert run --out converted.jsonl",
            "sweep run --vary lanes=1,2 --jobs 1",
            "simulate run --out predicted",
            f"run run --url {server.url} --out live",
            "compare run predicted",
            "compare live run",
            "explain run",
            "report run predicted",
        ):
            assert (command, cli(*command.split()).code) == (command, 0)
    assert dagreplay.compare("run", "predicted").joined.height == 4


def test_a_folder_of_the_first_format_replays():
    folder = next(path.parent for path in (DATA / "format-1").rglob("run.json"))
    assert dagreplay.simulate(folder).counts["requests"] == dagreplay.load_run(folder).counts["requests"]


def test_a_folder_made_from_a_recording_simulates_but_has_no_text_to_send(cli):
    dagreplay.simulate(write_lines("log.jsonl", SAMPLES["branch log"]), "first")
    assert cli("simulate", "first").code == 0
    with dagreplay.serve("fixed") as server:
        refusal = cli("run", "first", "--url", server.url)
    assert (refusal.code, "Replay the journal" in refusal.err) == (2, True)


def test_a_folder_is_not_replaced_by_its_own_replay_mixed_with_files_or_replayed_when_damaged(cli):
    dagreplay.simulate(FIXTURE, "run")
    shutil.copytree("run", "damaged")
    Path("damaged/graph.jsonl").write_text("")
    for arguments, cause in (
        (("run", "--out", "run", "--overwrite"), "is an input"),
        (("run", FIXTURE), "replayed alone"),
        (("damaged",), "digest"),
    ):
        result = cli("simulate", *arguments)
        assert (result.code, cause in result.err) == (2, True)
    assert dagreplay.verify("run")
