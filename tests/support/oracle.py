"""Judges records against the rows of a v2 trace. It imports nothing from the product."""

import json
from collections import Counter
from pathlib import Path

from tests.support.traces import MS, read_lines

FAILED = ("error", "timeout")


def plays_of(rows):
    plays = {}
    for item in rows:
        plays.setdefault(item.get("source_play_ordinal", item["play_id"]), []).append(item)
    return [members for _, members in sorted(plays.items())]


def judge(rows, records, origin_ns, lanes=None, on_error="stop-play"):
    assert Counter(r["request_id"] for r in records) == Counter(r["request_id"] for r in rows), "not once each"
    record_of = {record["request_id"]: record for record in records}
    plays = plays_of(rows)
    leads = [min((r for r in members if not r["dependencies"]), key=lambda r: r["not_before_ms"]) for members in plays]
    lane_free_ns = dict.fromkeys(range(lanes or 0), origin_ns)
    any_failure = any(record["status"] in FAILED for record in records)
    for lead, members in zip(leads, plays, strict=True):
        mine = [record_of[item["request_id"]] for item in members]
        for item, record in zip(members, mine, strict=True):
            if record["status"] == "skipped":
                assert on_error == "stop-play"
                assert any(r["status"] in FAILED and r["request_id"] in record["error"] for r in mine)
            if record["status"] == "cancelled":
                assert on_error == "abort"
                assert any_failure
            if record["due_perf_ns"] is None:
                assert record["status"] in ("skipped", "cancelled")
                assert record["start_perf_ns"] is None
                continue
            if item is not lead:
                expected = deadline_of(item, lead, record_of, on_error)
                assert (record["due_perf_ns"], record["gate"], record["gated_by"]) == expected, item["request_id"]
            elif lanes:
                assert record["due_perf_ns"] == lane_free_ns[record["lane"]], item["request_id"]
            else:
                offset_ms = lead["not_before_ms"] - min(other["not_before_ms"] for other in leads)
                assert record["due_perf_ns"] == origin_ns + round(offset_ms * MS)
            assert record["start_perf_ns"] is None or record["start_perf_ns"] >= record["due_perf_ns"], "early"
        if lanes and mine[0]["lane"] is not None:
            assert len({record["lane"] for record in mine}) == 1
            lane_free_ns[mine[0]["lane"]] = max(record["end_perf_ns"] or 0 for record in mine)


def deadline_of(item, lead, record_of, on_error):
    def event_ns(request_id, trigger):
        record = record_of[request_id]
        if on_error == "continue":
            return (trigger == "dispatch" and record["start_perf_ns"]) or record["end_perf_ns"]
        assert trigger == "dispatch" or record["status"] == "ok", "it ran after a failure"
        return record["start_perf_ns" if trigger == "dispatch" else "end_perf_ns"]

    offset_ns = round(max(0, item["not_before_ms"] - lead["not_before_ms"]) * MS)
    options = [(event_ns(lead["request_id"], "dispatch") + offset_ns, "floor", lead["request_id"])]
    for wait in item["dependencies"]:
        at_ns = event_ns(wait["request_id"], wait["trigger"]) + round(wait["delay_ms"] * MS)
        options.append((at_ns, wait["trigger"], wait["request_id"]))
    return max(options, key=lambda option: option[0])


def judge_folder(trace, folder, server_log=None):
    """With the referee's log, also holds the records against what the server saw."""
    (_, *rows), records = read_lines(trace), read_lines(Path(folder, "records.jsonl"))
    manifest = json.loads(Path(folder, "run.json").read_text())
    judge(rows, records, manifest["origin_perf_ns"], manifest["options"]["lanes"], manifest["options"]["on_error"])
    if server_log is None:
        return
    assert Counter(entry["request_id"] for entry in server_log) == Counter(item["request_id"] for item in rows)
    record_of, seen = ({item["request_id"]: item for item in items} for items in (records, server_log))
    text_of_prefix, prefix_of_text = {}, {}
    for item in rows:
        record, entry = record_of[item["request_id"]], seen[item["request_id"]]
        assert record["start_perf_ns"] <= entry["arrival_ns"] <= entry["eof_ns"] <= record["end_perf_ns"]
        assert (entry["prompt_tokens"], entry["max_tokens"]) == (item["input_length"], max(1, item["output_length"]))
        assert record["body_sha256"] == entry["body_sha256"]
        prefix = None
        for hash_id, text in zip(item["hash_ids"], entry["blocks"], strict=False):
            prefix = hash((prefix, hash_id))
            assert text_of_prefix.setdefault(prefix, text) == text, "equal ids gave different text"
            assert prefix_of_text.setdefault(text, prefix) == prefix, "different ids gave equal text"
