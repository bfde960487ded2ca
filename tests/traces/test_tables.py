"""CSV files: the length tables, and the request table."""

import gzip
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dagreplay
from tests.support.traces import MS
from tests.traces.by_length import links, shared

TABLES = {
    "Azure table": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2024-02-03 18:17:03.2500000,4808,10\n2024-02-03 18:17:04.7500000,180,8\n2024-02-03 18:17:13+00:00,110,27\n"
    ),
    "BurstGPT table": (
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "100.0,a,1,GPT-4,4808,10,4818,Conversation log\n101.5,,2,GPT-4,180,8,188,API log\n"
        "109.75,b,1,ChatGPT,110,27,137,Conversation log\n"
    ),
    "Vidur table": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,4808.0,10\n1.5,180,8\n9.75,110,27\n",
    "guidellm table": "timestamp,input_length,output_length\n1.25,4808,10\n2.75,180,8\n11,110,27\n",
    "request table": "start_s,end_s,input_tokens,output_tokens\n1,2.5,4808,10\n2.5,3,180,8\n10.75,11,110,27\n",
}


def continental(text):
    return text.replace(",", ";").replace(".", ",")


def with_rows(text, change):
    header, *rows = text.splitlines(keepends=True)
    return header + "".join(change(rows))


FORMS = {
    "clean": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "semicolons and a decimal comma": lambda text: continental(text).encode(),
    "a title in another encoding": lambda text: f"Requ\xeates de f\xe9vrier,,\n\n{text}".encode("cp1252"),
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n").encode(),
    "upper case": lambda text: (text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2]).encode(),
    "quotes and thousands": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).replace("4808", "4,808").encode(),
    "rows reversed": lambda text: with_rows(text, reversed).encode(),
    "an index column": lambda text: "".join(f"{n or ''},{row}\n" for n, row in enumerate(text.splitlines())).encode(),
}


def load(text, **options):
    Path("table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return dagreplay.load("table.csv", **options)


def rows_of(trace):
    return [(r.not_before_ns / MS, r.input_length, r.output_length) for r in trace.graph.requests]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_clean_result_and_survives_convert(kind, form):
    trace = load(FORMS[form](TABLES[kind]))
    assert (trace.sources[0].format, trace.notes) == (kind, ())
    converted = dagreplay.load(dagreplay.convert(trace, "v2.jsonl"))
    assert rows_of(trace) == rows_of(converted) == [(0, 4808, 10), (1500, 180, 8), (9750, 110, 27)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("timestamp;input_length;output_length\n1.250;10;1\n", "decimal point or groups thousands"),
        ("timestamp;input_length;output_length\n1,5;10;1\n2.5;10;1\n", r"csv:3: .*another decimal mark than '1,5'"),
        ("timestamp,input_length,output_length\n1,5,10,1\n", "csv:2: has more cells than the header"),
        ("timestamp,input_length,output_length\n1700000000000,10,1\n", "csv:2: .*If it is in milliseconds"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n02/03/2024 18:17:03,10,1\n", "order of day and month"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n17:03.2,10,1\n", "csv:2: TIMESTAMP is '17:03.2'"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n45325.76184,10,1\n", "csv:2: .*could be seconds, or days"),
        ("time,prompt,reply\n1,10,1\n", "no row names the columns of a known table"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_ambiguity(text, cause):
    with pytest.raises(dagreplay.InputError, match=cause):
        load(text)


@pytest.mark.parametrize(
    "times",
    [
        ("12/01/2024 23:59:59.5", "13/01/2024 00:00:01"),
        ("1/12/2024 11:59:59.5 PM", "1/13/2024 12:00:01 AM"),
        ("01.02.2024 23:59:59,5", "02.02.2024 00:00:01"),
        ("31 Jan 2024 23:59:59.5", "1 Feb 2024 0:00:01"),
    ],
)
def test_dates_in_a_countrys_form_are_read_where_the_order_of_day_and_month_shows(times):
    trace = load("TIMESTAMP;ContextTokens;GeneratedTokens\n" + "".join(f"{time};10;1\n" for time in times))
    assert rows_of(trace) == [(0, 10, 1), (1500, 10, 1)]


CONVERSATIONS = (
    "Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n"
    "0,a,2,700,5\n1,b,1,50,5\n3,,1,60,0\n10,a,2,900,5\n20,a,2,400,5\n"
)


def test_a_burstgpt_session_is_a_chain_and_its_failed_calls_are_left_out():
    trace = load(CONVERSATIONS)
    assert links(trace) == {700: [], 900: [(700, "sequence", 8)], 400: [(900, "sequence", 8)], 50: []}
    assert (shared(trace, 700, 900), shared(trace, 900, 400)) == (640, 0)
    assert "failed call: 1 row" in trace.doubts[0]


@pytest.mark.parametrize(
    "text",
    [
        CONVERSATIONS.replace("900", "many"),
        "start_s,end_s,input_tokens,output_tokens,client\n0,1,9,1,x\n1,2,many,1,x\n0,1,50,1,y\n",
    ],
)
def test_a_bad_row_takes_its_play_with_it(cli, text):
    trace = load(text, skip_invalid=True)
    assert (list(links(trace)), any("left out 1 invalid play" in doubt for doubt in trace.doubts)) == ([50], True)
    assert "--skip-invalid" in cli("inspect", "table.csv").err


def test_a_table_beyond_the_limit_is_refused_but_its_first_plays_load(monkeypatch):
    monkeypatch.setattr("dagreplay.traces.formats.length_table.MAX_REQUESTS", 2)
    text = with_rows(TABLES["Vidur table"], reversed)
    assert rows_of(load(text, plays=2)) == [(0, 4808, 10), (1500, 180, 8)]
    with pytest.raises(dagreplay.InputError, match="over 2 rows"):
        load(text)


ODD_CELLS = [
    "",
    "-1",
    "0",
    "1.5",
    "1,5",
    '"',
    "1e999",
    "9" * 5000,
    "NaN",
    "x",
    "\0",
    "\n",
    "\xb2",
    "9999-12-31 00:00:00",
]


@settings(max_examples=300)
@given(st.sampled_from([*TABLES.values(), CONVERSATIONS]), st.randoms(use_true_random=True))
def test_a_damaged_table_is_replayed_or_refused_and_never_crashes(text, chance):
    pieces = re.split(r"([;\n])", continental(text)) if chance.random() < 0.3 else re.split(r"([,\n])", text)
    for _ in range(chance.randint(1, 3)):
        pieces[chance.randrange(len(pieces))] = chance.choice(ODD_CELLS)
    try:
        trace = load("".join(pieces), skip_invalid=chance.random() < 0.3)
    except dagreplay.InputError as error:
        assert "table.csv" in str(error)
    else:
        assert dagreplay.verify(dagreplay.simulate(trace, "run", overwrite=True))
