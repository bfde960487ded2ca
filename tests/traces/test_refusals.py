import gzip
import json
import resource
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dagreplay
from tests.support.processes import linux_only, started
from tests.support.scripted import scripted
from tests.support.traces import edge, header, row, write_lines, write_trace
from tests.traces.samples import SAMPLES

BAD_SECOND_ROWS = {
    "dependency cycle: b -> b": row("b", edge("b")),
    "'ghost', which is not in the trace": row("b", edge("ghost")),
    "Edges cannot cross plays": row("b", edge("a"), play="other"),
    "duplicate request id 'a', also at trace.jsonl:2": row("a"),
    "need 3 hash ids, but there are 1": row("b", tokens=9),
    "not_before_ms is negative": row("b", floor=-1),
    "dependencies[0].delay_ms is negative": row("b", edge("a", -5)),
    "NaN or infinite": row("b", floor=float("inf")),
    "Did you mean 'dependencies'": row("b", dependancies=[edge("a")]),
    "Did you mean 'delay_ms'": row("b", {"request_id": "a", "trigger": "completion", "relation": "join", "delay": 1}),
    "Only a spawn may use": row("b", edge("a", 0, "join", "dispatch")),
    "has no 'model'": row("b", model=None),
    "input_length is wrong": row("b", tokens=3.5),
    "2^64": row("b", ids=[2**64]),
    "not as floats": row("b", ids=[1.5e19]),
    "alias": row("b", input_tokens=99),
    "<= 50000000": row("b", output=10**12),
    "source_play_ordinal changes": row("b", source_play_ordinal=0),
    "no reply comes before it": row("b", edge("a"), session="other", ids=[1, 2], reply_tokens=1),
    "the reply of 'a' has only 1": row("b", edge("a"), ids=[1, 2], reply_tokens=2),
    "grows by only 0": row("b", edge("a"), reply_tokens=1),
    "a second header": header(),
}


@pytest.mark.parametrize("cause", BAD_SECOND_ROWS)
def test_a_bad_row_is_refused_with_its_line_and_cause_and_nothing_is_sent(cli, cause):
    with scripted() as (url, calls):
        result = cli("run", write_trace(row("a"), BAD_SECOND_ROWS[cause]), "--url", url)
    assert (result.code, calls, Path("runs").exists()) == (2, [], False)
    assert result.err.startswith("error: trace.jsonl:3: ")
    assert cause in result.err


def test_a_cycle_is_named_as_a_path(cli):
    trace = write_trace(row("root"), row("a", edge("c")), row("b", edge("a")), row("c", edge("b")))
    assert "a -> b -> c -> a" in cli("inspect", trace).err


def test_several_faults_are_listed_at_once(cli):
    err = cli("inspect", write_trace(row("a", floor=-1), row("b"), row("c", tokens=99))).err
    assert ("trace.jsonl:2:" in err, "trace.jsonl:3:" in err, "trace.jsonl:4:" in err) == (True, False, True)


GOOD = "".join(json.dumps(line) + "\n" for line in (header(), row("a"), row("b")))
BAD_FILES = {
    "bad:3: the JSON is cut off": GOOD[:-30].encode(),
    "bad:1: these are agentic Mooncake v2 rows, but the header is missing": GOOD.partition("\n")[2].encode(),
    "holds no request": GOOD.partition("\n")[0].encode(),
    "the file is empty": b"\n\n",
    "bad:3: this line is not UTF-8": GOOD.replace('"b"', '"caf\xe9"').encode("latin-1"),
    "UTF-16": GOOD.encode("utf-16"),
    "gzip data is cut off": gzip.compress(GOOD.encode())[:-20],
    "nested too deeply": GOOD.encode() + b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}",
    "a file of literal prompts": b'{"model":"m","messages":[]}',
    "no known trace format has the keys ['requests']": b'{"requests":[{"url":"/"}]}',
    "dag_jsonl": b'{"session_id":"s","turns":[]}',
    "no known trace format has the keys ['data']": b'{"data":[{"id":"model"}]}',
    "OpenTelemetry export has 0 spans": b'{"resourceSpans":[]}',
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "--block-size": b'{"input_length":128,"output_length":1,"hash_ids":[1,2]}',
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_name(cli, cause):
    Path("bad").write_bytes(BAD_FILES[cause])
    result = cli("inspect", "bad")
    assert result.code == 2
    assert cause in result.err


def test_an_id_that_two_inputs_declare_is_refused(cli):
    result = cli("inspect", write_trace(row("a")), write_trace(row("b"), name="other.jsonl"))
    assert "other.jsonl: play id 'p' is also declared by trace.jsonl" in result.err


def test_a_broken_trace_in_a_folder_is_never_skipped(cli):
    Path("folder").mkdir()
    write_trace(row("a"), name="folder/good.jsonl")
    Path("folder/broken.json").write_text("<html>Not found</html>")
    assert cli("inspect", "folder").code == 2


@linux_only
@pytest.mark.parametrize("filler", [b" ", b"\n"])
def test_a_gzip_bomb_is_refused_under_a_cap_on_memory_and_time(filler):
    Path("bomb.gz").write_bytes(gzip.compress(GOOD.encode()) + gzip.compress(filler * 2**24) * 400)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    with started("inspect", "bomb.gz", preexec_fn=cap) as process:
        assert (process.wait(), "decompresses to over" in process.stderr.read()) == (2, True)


def test_a_line_past_the_limit_is_refused(cli, monkeypatch):
    monkeypatch.setattr("dagreplay.traces.files.MAX_DOCUMENT_CHARS", 2**20)
    assert "trace.jsonl:2: one line or JSON value is over 1 MiB" in cli("inspect", write_trace(row("a" * 2**20))).err


ODD_VALUES = [None, -1, 0, 1.5, 1e300, 2**70, True, "", "x", "NaN", [], [None], [[]], {}, {"a": 1}]


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, inner in items for place in [(value, key), *places(inner)]]


@settings(max_examples=900)
@given(st.sampled_from(list(SAMPLES)), st.randoms(use_true_random=True))
def test_a_damaged_file_is_replayed_or_refused_and_never_crashes(kind, chance):
    lines = json.loads(json.dumps(SAMPLES[kind]))
    for _ in range(chance.randint(0, 2)):
        container, key = chance.choice(places(lines))
        container[key] = json.loads(json.dumps(chance.choice(ODD_VALUES)))
    content = bytearray(write_lines("damaged", lines).read_bytes())
    if chance.random() < 0.3:
        at = chance.randrange(len(content))
        content[at : at + chance.randint(0, 9)] = chance.choice([b"", b'"', b"\xff", b"\n", b"\\ud800", b"{", b"\0"])
    Path("damaged").write_bytes(content)
    try:
        trace = dagreplay.load("damaged")
    except dagreplay.InputError as error:
        assert "damaged" in str(error)
    else:
        assert dagreplay.verify(dagreplay.simulate(trace, "run", overwrite=True))
