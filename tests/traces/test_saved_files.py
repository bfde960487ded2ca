import gzip
import json
from pathlib import Path

import pytest

import dagreplay
from tests.support.processes import started
from tests.support.traces import (
    FIXTURE,
    edge,
    edges_of,
    read_lines,
    records_of,
    row,
    shared_blocks,
    write_lines,
    write_trace,
)
from tests.traces.samples import SAMPLES


def as_text(lines, **options):
    return "".join(json.dumps(line, **options) + "\n" for line in lines)


def with_floats(value):
    if isinstance(value, dict):
        return {key: inner if key == "frozen_input_snapshot" else with_floats(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_floats(inner) for inner in value]
    return float(value) if type(value) is int and value < 2**53 else value


def as_data_frame(lines):
    keys = {key for line in lines for key in line}
    return [{**dict.fromkeys(sorted(keys)), **line} for line in lines]


FORMS = {
    "BOM": lambda lines: as_text(lines).encode("utf-8-sig"),
    "CRLF": lambda lines: as_text(lines).replace("\n", "\r\n").encode(),
    "blank lines": lambda lines: ("\n \n" + as_text(lines).replace("\n", "\n\n")).encode(),
    "no last newline": lambda lines: as_text(lines).rstrip().encode(),
    "gzip in members": lambda lines: b"".join(gzip.compress(as_text([line]).encode()) for line in lines),
    "sorted keys": lambda lines: as_text(lines, sort_keys=True).encode(),
    "indented": lambda lines: as_text(lines, indent=2).encode(),
    "one array": lambda lines: json.dumps(lines, indent=1).encode(),
    "floats for integers": lambda lines: as_text(with_floats(lines)).encode(),
    "null for absent": lambda lines: as_text(as_data_frame(lines)).encode(),
    "an extra field": lambda lines: as_text([{**line, "team": {"name": "search"}} for line in lines]).encode(),
}


def as_v2(trace):
    return dagreplay.convert(trace, "converted.jsonl", overwrite=True).read_bytes()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_file_as_people_save_it_gives_the_clean_result(kind, form):
    Path("saved").write_bytes(FORMS[form](SAMPLES[kind]))
    assert as_v2("saved") == as_v2(write_lines("clean", SAMPLES[kind]))


@pytest.mark.parametrize("kind", ["v2", "v1", "dynamo", "branch log", "tracelab", "bailian", "opentelemetry"])
def test_rows_in_any_order_give_the_same_run(kind):
    for name, lines in (("clean", SAMPLES[kind]), ("reversed", SAMPLES[kind][::-1])):
        dagreplay.simulate(write_lines(f"{name}.jsonl", lines), name, server="fixed", lanes=1)
    assert records_of("clean") == records_of("reversed")


@pytest.mark.parametrize("kind", SAMPLES)
def test_convert_reads_back_to_the_same_graph(kind):
    original = dagreplay.load(write_lines("clean", SAMPLES[kind]))
    converted = dagreplay.load(dagreplay.convert(original, "out.jsonl.gz"))
    assert (as_v2(converted), edges_of(converted)) == (as_v2(original), edges_of(original))
    for ours, theirs in zip(original.graph.requests, converted.graph.requests, strict=True):
        assert (ours.id, ours.reply_tokens, ours.not_before_ns, ours.recorded_ns) == (
            theirs.id,
            theirs.reply_tokens,
            theirs.not_before_ns,
            theirs.recorded_ns,
        )
        first = original.graph.requests[0].id
        assert shared_blocks(original, first, ours.id) == shared_blocks(converted, first, ours.id)


def test_convert_keeps_ids_and_carried_fields_and_replaces_no_file_unasked(cli):
    trace = write_trace(row("\u00e9\u4e16", ids=[2**64 - 1], priority=3), row("b", edge("\u00e9\u4e16", 0.000001)))
    assert cli("convert", trace, "--out", "out.jsonl").code == 0
    assert [{**item, "source_play_ordinal": 0} for item in read_lines(trace)[1:]] == read_lines("out.jsonl")[1:]
    assert cli("convert", FIXTURE, "--out", "out.jsonl").code == 2


def test_an_unknown_key_is_reported_once():
    trace = dagreplay.load(write_trace(row("a", tenant="x"), row("b", tenant="y")))
    assert trace.notes == ("trace.jsonl:2: ignored the unknown key 'tenant'.",)


def test_standard_input_is_a_trace():
    with started("inspect", "-", "--json", stdin=FIXTURE.open("rb")) as process:
        assert json.load(process.stdout)["requests"] == 9


def test_stray_files_in_a_folder_change_nothing():
    Path("folder/inner").mkdir(parents=True)
    clean = as_v2(write_lines("folder/inner/play.json", SAMPLES["weka"]))
    for name, content in {
        "README.md": "[![x](y)] {",
        "._play.json": "\0\5",
        "play.json~": as_text(SAMPLES["weka"]),
    }.items():
        Path("folder", name).write_text(content)
    Path("folder/latest").symlink_to("inner")
    assert as_v2("folder") == clean


def test_long_id_lists_give_the_same_tree_as_parsing_every_id():
    history = list(range(1000, 1600))
    lists = [history, [*history, 7], history[:400], [*history[:399], 13990], [*history[:399], 139, 5], history]
    trace = write_trace(*(row(str(number), ids=ids) for number, ids in enumerate(lists)))
    assert [item["hash_ids"] for item in read_lines(dagreplay.convert(trace, "out.jsonl"))[1:]] == lists


def test_files_with_different_block_sizes_keep_their_own_sharing():
    trace = dagreplay.load([write_lines("a", SAMPLES["mooncake"]), write_lines("b", SAMPLES["mooncake"]), FIXTURE])
    assert trace.graph.prompts.block_tokens == 64
    assert (shared_blocks(trace, "row:0", "row:2"), shared_blocks(trace, "row:0", "input2:row:0")) == (8, 0)


def test_real_extremes_are_within_the_limits():
    huge = row("huge", ids=range(225_000), floor=22 * 3_600_000, play="a")
    chain = [row(f"c{n}", *([edge(f"c{n - 1}")] if n else []), play="b") for n in reversed(range(100_000))]
    children = [row(f"k{n}", edge("fork", 0, "spawn"), play="c", session=f"k{n}") for n in range(10_000)]
    join = row("join", *(edge(child["request_id"], 0, "join") for child in children), play="c")
    run = dagreplay.simulate(write_trace(huge, *chain, row("fork", play="c"), *children, join), "run", server="fixed")
    assert (run.counts["ok"], run.counts["children_completed"]) == (110_003, 10_000)
