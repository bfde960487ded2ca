"""Judges a steady run against the rows of a v2 trace and its logged admissions. It imports nothing from the product."""

import json
from collections import Counter
from pathlib import Path

from tests.support.oracle import FAILED, deadline_of, plays_of
from tests.support.traces import MS, read_lines


def judge_steady(rows, admissions, records, window, options):
    """`options` has lanes, on_error and warmup_s, and the origin as `origin_ns`."""
    assert set(Counter(record["request_id"] for record in records).values()) <= {1}, "a request was recorded twice"
    record_of, plays = {record["request_id"]: record for record in records}, plays_of(rows)
    unjudged, lane_free_ns, primed_ns = set(record_of), {}, options["origin_ns"]
    for admission in admissions:
        members = _members(plays[admission["play_number"]], admission)
        lead = min((item for item in members if not item["dependencies"]), key=lambda item: item["not_before_ms"])
        mine = [record_of[item["request_id"]] for item in members if item["request_id"] in record_of]
        unjudged -= {record["request_id"] for record in mine}
        for item in members:
            _judge_request(item, lead, record_of, admission, options["on_error"])
        last_end_ns = max(record["end_perf_ns"] or 0 for record in mine)
        if not admission["part"]:
            assert (
                admission["due_ns"] == lane_free_ns[admission["lane"]]
                if options["lanes"]
                else admission["lane"] is None
            )
            assert admission["due_ns"] >= primed_ns
        elif admission["part"].get("primes"):
            primed_ns = max(primed_ns, last_end_ns)
        else:
            assert admission["due_ns"] == primed_ns + round(lead["not_before_ms"] * MS)
            assert window["start_ns"] == primed_ns + round(options["warmup_s"] * 1000) * MS
            _judge_catch(plays[admission["play_number"]], admission, admissions)
        lane_free_ns[admission["lane"]] = last_end_ns
    assert not unjudged, "recorded, but never admitted"
    aborted = options["on_error"] == "abort" and any(record["status"] in FAILED for record in records)
    for record in records:
        if start_ns := record["start_perf_ns"]:
            phase = (
                "warmup" if start_ns < window["start_ns"] else "measured" if start_ns < window["end_ns"] else "drain"
            )
            assert record["phase"] == phase
            if phase == "measured" and record["status"] == "cancelled" and not aborted:
                assert record["end_perf_ns"] >= window["give_up_ns"], "it was not waited for"
        assert record["phase"]


def _members(whole, admission):
    prefix, part = f"{admission['copy']}~" if admission["copy"] else "", admission["part"]
    chosen = [whole[number] for number in part["rows"]] if part else whole
    if part and part.get("primes"):
        chosen = [item | {"dependencies": [], "not_before_ms": 0, "output_length": 1} for item in chosen]
    elif part:
        chosen = [item | {"not_before_ms": ns / MS} for item, ns in zip(chosen, part["floors_ns"], strict=True)]
    kept = {item["request_id"] for item in chosen}
    return [
        item
        | {
            "request_id": prefix + item["request_id"],
            "dependencies": [
                wait | {"request_id": prefix + wait["request_id"]}
                for wait in item["dependencies"]
                if wait["request_id"] in kept
            ],
        }
        for item in chosen
    ]


def _judge_request(item, lead, record_of, admission, on_error):
    record = record_of.get(item["request_id"])
    if record is None:
        parents = (record_of.get(wait["request_id"]) for wait in item["dependencies"])
        assert not all(parent and parent["due_perf_ns"] for parent in parents), f"{item['request_id']} was dropped"
        return
    assert record["output_length"] == item["output_length"]
    if record["due_perf_ns"] is None:
        assert (record["status"] in ("skipped", "cancelled"), record["start_perf_ns"]) == (True, None)
        return
    logged = admission["due_ns"], admission["gate"], admission["gated_by"]
    expected = logged if item is lead else deadline_of(item, lead, record_of, on_error)
    assert (record["due_perf_ns"], record["gate"], record["gated_by"]) == expected, item["request_id"]
    assert record["lane"] == admission["lane"]
    assert record["start_perf_ns"] is None or record["start_perf_ns"] >= record["due_perf_ns"], "early"


def _judge_catch(whole, admission, admissions):
    """What was left out could have ended, and each session that was cut in two has one primer."""
    rest = [whole[number] for number in admission["part"]["rows"]]
    done = [item for item in whole if item not in rest]
    awaited = {wait["request_id"] for item in done for wait in item["dependencies"] if wait["trigger"] == "completion"}
    assert not awaited & {item["request_id"] for item in rest}
    primers = [
        whole[number]
        for other in admissions
        if other["part"] and other["part"].get("primes")
        if (other["play_number"], other["copy"]) == (admission["play_number"], admission["copy"])
        for number in other["part"]["rows"]
    ]
    in_progress = {item["session_id"] for item in rest} & {item["session_id"] for item in done}
    assert sorted(item["session_id"] for item in primers) == sorted(in_progress)
    assert all(item in done for item in primers)


def judge_steady_folder(trace, folder):
    manifest = json.loads(Path(folder, "run.json").read_text())
    logged, records = (read_lines(Path(folder, f"{name}.jsonl")) for name in ("admissions", "records"))
    options = manifest["options"] | {"origin_ns": manifest["origin_perf_ns"]}
    judge_steady(read_lines(trace)[1:], logged, records, manifest["window"], options)
