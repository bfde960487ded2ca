import json
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import DATA, FIXTURE, MS, read_lines, write_lines


def shift(record, milliseconds, *events):
    for event in events:
        record[f"{event}_perf_ns"] += milliseconds * MS


TAMPERING = {
    "early": lambda records: records["a:root:001"].update(start_perf_ns=records["a:root:001"]["due_perf_ns"] - 1),
    "a:root:001: started 5000000 ns early": lambda records: shift(records["a:root:001"], -5, "due", "start"),
    "a:background:000: has no record": lambda records: records.pop("a:background:000"),
    "recorded 2 times": lambda records: records.update(again=records["b:child:000"]),
    "not in the trace": lambda records: records.update(extra={**records["b:child:000"], "request_id": "extra"}),
    "was cancelled, but": lambda records: records["a:background:000"].update(status="cancelled"),
    "is ok, but has an error": lambda records: records["a:root:002"].update(http_status=500),
    "not marked as a mismatch": lambda records: records["a:root:002"].update(usage_completion_tokens=99),
    "its gate is": lambda records: records["a:root:002"].update(gated_by="a:child:000"),
    "b:root:000: started 1000000 ns early": lambda records: shift(records["a:background:000"], 1, "end"),
    "without the completion of a:child:001": lambda records: records["a:child:001"].update(status="error"),
}


@pytest.mark.parametrize("finding", TAMPERING)
def test_verify_rejects_a_run_that_broke_the_contract(cli, finding):
    dagreplay.simulate(FIXTURE, "run", server="fixed", lanes=1)
    assert cli("verify", "run").code == 0
    records = {record["request_id"]: record for record in read_lines("run/records.jsonl")}
    TAMPERING[finding](records)
    write_lines("run/records.jsonl", records.values())
    result = cli("verify", "run")
    assert result.code == 1
    assert finding in result.out


def test_a_run_verifies_after_its_trace_and_its_folder_have_moved():
    Path("copy.jsonl").write_bytes(FIXTURE.read_bytes())
    dagreplay.simulate("copy.jsonl", "run")
    Path("copy.jsonl").unlink()
    assert dagreplay.verify(Path("run").rename("moved"))


def test_a_folder_from_a_later_format_is_refused_by_version(cli):
    dagreplay.simulate(FIXTURE, "run")
    Path("run/run.json").write_text(json.dumps({"format_version": 99}))
    result = cli("verify", "run")
    assert (result.code, "format version 99" in result.err) == (2, True)


def test_files_of_format_version_1_still_open():
    run = dagreplay.load_run(DATA / "format-1/run")
    assert dagreplay.verify(run)
    assert (len(run.records), len(run.outputs), len(run.graph.requests)) == (2, 2, 2)
    journal = Path("journal.db")
    journal.write_bytes((DATA / "format-1/journal.db").read_bytes())
    assert json.loads(dagreplay.load(journal).graph.recorded["second"].body())["messages"][-1]["content"] == "And then?"
