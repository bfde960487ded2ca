import csv
import json
import re
from pathlib import Path

import polars as pl
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

import dagreplay
from tests.support.traces import FIXTURE, edge, read_lines, row, write_trace

MARKUP = "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1><a href='x'>link</a>"


def hostile_run():
    rows = (
        row(MARKUP, play=MARKUP, session=MARKUP),
        row("=1+1", edge(MARKUP), play=MARKUP),
        row("\x1b[2J[bold]x", play="\x1b]0;t\x07"),
    )
    return dagreplay.simulate(write_trace(*rows), "run")


def test_ids_stay_text_in_html_csv_and_on_the_terminal(cli):
    run = hostile_run()
    for html in (dagreplay.report(run).read_text(encoding="utf-8"), dagreplay.explain(run)._repr_html_()):
        assert ("<script>window.hacked" in html, "<img src=x" in html, "&lt;img src=x" in html) == (False, False, True)
    with dagreplay.export(run, "csv").open(encoding="utf-8", newline="") as file:
        assert "'=1+1" in [line["request_id"] for line in csv.DictReader(file)]
    shown = cli("explain", "run", "\x1b]0;t\x07").out
    assert ("\x1b" in shown, "\\x1b[2J[bold]x" in shown) == (False, True)


def test_a_report_replaces_an_earlier_report_and_no_other_file(cli):
    dagreplay.simulate(FIXTURE, "run")
    Path("mine.html").write_text("<p>mine</p>")
    assert [cli("report", "run", *out).code for out in ([], [], ["--out", "mine.html"])] == [0, 0, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"context_tokens": 5}},
        {"duration_s": 1e-9},
        {"server": "fixed", "settings": {"ttft_ms": 0, "itl_ms": 0}, "time_scale": 0},
    ],
)
def test_a_run_with_nothing_to_measure_still_reports_and_exports(options):
    run = dagreplay.simulate(FIXTURE, "run", **options)
    assert run.manifest.verdict in dagreplay.report(run, run).read_text(encoding="utf-8")
    assert run.manifest.verdict in dagreplay.report(run).read_text(encoding="utf-8")
    assert all(dagreplay.export(run, kind).exists() for kind in ("csv", "parquet", "perfetto", "aiperf"))


def test_parquet_holds_the_records():
    run = dagreplay.simulate(FIXTURE, "run")
    assert pl.read_parquet(dagreplay.export(run, "parquet")).equals(run.records)


def test_a_perfetto_trace_has_a_closed_slice_for_each_request():
    run = dagreplay.simulate(FIXTURE, "run", server="fixed")
    events = [packet.track_event for packet in Trace.FromString(dagreplay.export(run, "perfetto").read_bytes()).packet]
    begun = [event.name for event in events if event.type == TrackEvent.TYPE_SLICE_BEGIN]
    assert set(begun) == {*run.records["request_id"], "to first token"}
    assert len(begun) == sum(event.type == TrackEvent.TYPE_SLICE_END for event in events) == 18


def test_aiperf_files_keep_its_definitions():
    folder = dagreplay.export(dagreplay.simulate(FIXTURE, "run", server="fixed", settings={"tail_ms": 50}), "aiperf")
    lines = {line["metadata"]["x_request_id"]: line for line in read_lines(folder / "profile_export.jsonl")}
    child = lines["a:child:001"]
    assert child["metadata"]["request_end_ns"] - child["metadata"]["request_start_ns"] == 70_000_000
    assert (child["metadata"]["turn_index"], child["metadata"]["parent_correlation_id"]) == (1, "a:root")
    assert child["metrics"]["request_latency"] == {"value": 70, "unit": "ms"}
    totals = json.loads((folder / "profile_export_aiperf.json").read_text())
    assert (totals["request_count"]["avg"], totals["total_osl"]["avg"], totals["inter_token_latency"]["p99"]) == (
        9,
        54,
        10,
    )


def test_aiperf_sessions_of_two_plays_stay_apart_and_requests_are_numbered_as_issued():
    rows = [
        line
        for play in ("p", "q")
        for line in (
            row(f"{play}0", play=play, session="root"),
            row(f"{play}1", edge(f"{play}0", 5, "spawn"), play=play, session="child"),
            row(f"{play}2", edge(f"{play}0", 9), play=play, session="root"),
        )
    ]
    folder = dagreplay.export(dagreplay.simulate(write_trace(*rows), "run", server="fixed"), "aiperf")
    lines = [line["metadata"] for line in read_lines(folder / "profile_export.jsonl")]
    by_id = {line["x_request_id"]: line for line in lines}
    assert len({line["x_correlation_id"] for line in lines}) == len({line["conversation_id"] for line in lines}) == 4
    for play in ("p", "q"):
        root, child, later = (by_id[f"{play}{n}"] for n in range(3))
        own = root["x_correlation_id"]
        assert (later["x_correlation_id"], child["parent_correlation_id"], child["root_correlation_id"]) == (own,) * 3
    assert [line["session_num"] for line in sorted(lines, key=lambda line: line["credit_issued_ns"])] == [*range(6)]


def test_a_report_takes_any_number_of_runs(cli):
    names = [f"run{ttft_ms}" for ttft_ms in (20, 10, 30, 40)]
    for name in names:
        dagreplay.simulate(FIXTURE, name, server="fixed", settings={"ttft_ms": int(name[3:])})
    page = Path(cli("report", *names).out.strip())
    assert page == Path("run40/comparison.html")
    text = page.read_text(encoding="utf-8")
    row_of_ttft = text[text.index(">TTFT p90<") :].partition("</tr>")[0]
    assert re.findall(r"([-+][\d.]+%) <mark[^>]*>(\w+)", row_of_ttft) == [
        ("-50.0%", "better"),
        ("+50.0%", "worse"),
        ("+100.0%", "worse"),
    ]


def test_the_demo_verifies_both_runs_and_ends_with_a_report(cli):
    result = cli("demo", "--out", "demo")
    assert (result.code, result.out.count("VERIFIED"), Path("demo/report.html").exists()) == (0, 2, True)
    assert cli(*result.out.splitlines()[-1].split()[1:]).code == 0
