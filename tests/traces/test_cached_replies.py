import json
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import edge, row, write_trace
from tests.traces.results import saved

SMALL_BLOCKS = {"block_tokens": 4, "kv_blocks": 1000}


def conversation(play="p", floor=0, **reply):
    """A prompt of 10 tokens and a reply of 11. The next prompt has 24."""
    first = row(f"{play}1", play=play, floor=floor, ids=[1, 2, 3], tokens=10, output=11)
    return first, row(f"{play}2", edge(f"{play}1"), play=play, floor=floor, ids=[1, 2, 4, 5, 6, 7], **reply)


def hits(trace, **options):
    return dagreplay.simulate(trace, settings=SMALL_BLOCKS, **options).records["usage_cached_tokens"].to_list()


@pytest.mark.parametrize(
    ("reply", "option", "hit_tokens", "allowed_tokens"),
    [
        ({}, "auto", 8, 8),
        ({}, "always", 20, 21),
        ({"reply_tokens": 11}, "auto", 20, 21),
        ({"reply_tokens": 5}, "auto", 12, 15),
        ({"reply_tokens": 11}, "never", 8, 8),
    ],
)
def test_a_repeated_reply_is_a_hit_and_every_ceiling_knows_it(reply, option, hit_tokens, allowed_tokens):
    trace = dagreplay.load(write_trace(*conversation(**reply)), cached_replies=option)
    assert hits(trace) == [0, hit_tokens]
    overview = dagreplay.inspect(trace)
    ceilings = overview.ideal_cache_reuse, overview.workload.reuse.at([10**6])[0]
    assert [*ceilings, dagreplay.simulate(trace).metrics["ideal_cache_reuse"]] == pytest.approx(
        [allowed_tokens / 34] * 3
    )


def test_the_reply_of_two_plays_with_one_history_counts_once():
    overview = dagreplay.inspect(write_trace(*conversation(reply_tokens=11), *conversation("q", 9000, reply_tokens=11)))
    assert [overview.ideal_cache_reuse, overview.workload.reuse.at([10**6])[0]] == pytest.approx([(21 + 34) / 68] * 2)


def test_a_rewritten_history_repeats_no_reply_even_with_always():
    trace = write_trace(conversation()[0], row("p2", edge("p1"), ids=[1, 9, 4, 5, 6, 7]))
    assert hits(trace, cached_replies="always") == [0, 4]


def test_a_request_tables_prefix_tokens_count_the_reply():
    table = "start_s,end_s,input_tokens,output_tokens,session,prefix_tokens\n0,1,40,41,s,0\n9,10,100,1,s,81\n"
    assert hits(saved(table)) == hits(dagreplay.import_run("results")) == [0, 80]


def test_a_live_run_says_what_it_adds_and_its_folder_simulates_what_it_sent():
    trace = write_trace(*conversation(reply_tokens=11))
    with dagreplay.serve("fixed", settings={"ttft_ms": 0, "itl_ms": 0}) as server:
        live = dagreplay.run(trace, url=server.url, loose_lengths=True)
    assert "up to 11 more prompt tokens" in " ".join(repr(live).split())
    assert hits(live) == [0, 8]
    assert "cached replies: never in A" in repr(dagreplay.compare(live, dagreplay.simulate(trace)))


def test_convert_says_that_its_own_key_may_be_refused_and_can_leave_it_out(cli):
    trace = write_trace(*conversation(reply_tokens=11))
    assert "--cached-replies never" in cli("convert", trace, "--out", "kept.jsonl").err
    assert hits("kept.jsonl") == [0, 20]
    result = cli("convert", trace, "--out", "plain.jsonl", "--cached-replies", "never")
    assert "reply_tokens" not in result.err + Path("plain.jsonl").read_text()


def test_the_ceiling_of_a_real_chat_benchmark_is_what_its_server_reached(public_data):
    folder = public_data / "gpu/b200-llama-3.3-70b-fp4-tp2"
    reached = json.loads((folder / "server.json").read_text())["runs"]["c16"]["server_hit_rate"]
    overview = dagreplay.inspect(folder / "c16.csv.gz")
    assert overview.ideal_cache_reuse == pytest.approx(reached, abs=0.03)
    assert overview.workload.reuse.at([10**9])[0] == pytest.approx(overview.ideal_cache_reuse, abs=1e-4)
