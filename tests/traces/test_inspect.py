import json
import random
from collections import OrderedDict
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import FIXTURE, row, synthetic, write_lines, write_trace
from tests.traces.samples import SAMPLES, Transcript


def test_the_spreads_tell_tools_from_people_and_leave_out_the_wait_for_children(cli):
    log = Transcript().prompt(0).reply(1, "a", 640, 10, tool=("t", "Task")).reply(1, "a", 640, tool=("u", "Task"))
    log.result(31, "t", agentId="x").result(32, "u", agentId="y").reply(33, "b", 1000).prompt(93).reply(94, "c", 1280)
    children = [row for name in "xy" for row in Transcript(agent=name).prompt(1).reply(30, name, 100)]
    spreads = json.loads(cli("inspect", write_lines("log", log + children), "--repeat", 2, "--json").out)["spreads"]
    assert {name: (spread["count"], spread["p50"], spread["max"]) for name, spread in spreads.items()} == {
        "requests_per_play": (2, 5, 5),
        "sessions_per_play": (2, 3, 3),
        "turns_per_session": (6, 1, 3),
        "fan_out": (2, 2, 2),
        "prompt_tokens": (10, 640, 1280),
        "new_prompt_tokens": (10, 320, 640),
        "output_tokens": (10, 50, 50),
        "recorded_latency_ms": (10, 1000, 29_000),
        "tool_ms": (2, 2000, 2000),
        "think_ms": (2, 60_000, 60_000),
    }


@pytest.mark.parametrize(
    ("kind", "spread", "longest_ms"),
    [("applied compute", "tool_ms", 500), ("v1", "other_pause_ms", 25), ("bailian", "start_to_start_ms", 8750)],
)
def test_a_pause_is_named_only_as_far_as_the_format_tells(kind, spread, longest_ms):
    spreads = dagreplay.inspect(write_lines("trace", SAMPLES[kind])).spreads
    assert {name: found.max for name, found in spreads.items() if name.endswith("_ms")} == {spread: longest_ms}


def test_reuse_at_every_size_is_that_of_a_plain_lru_cache_of_blocks():
    chance, prompts = random.Random(5), [[0]]
    for _ in range(300):
        earlier = chance.choice(prompts[-20:] if chance.random() < 0.9 else prompts)
        prompts.append(earlier[: chance.randint(0, 12)] + [chance.randrange(3) for _ in range(chance.randint(1, 3))])
    rows = [row(str(n), play=f"{n:03}", floor=n, ids=ids, output=4) for n, ids in enumerate(prompts)]

    def plain_reuse(capacity_blocks):
        cache, hits = OrderedDict(), 0
        for number, ids in enumerate(prompts):
            blocks = [tuple(ids[: depth + 1]) for depth in range(len(ids))]
            hits += sum(block in cache for block in blocks)
            for block in [number, *reversed(blocks)]:  # The reply's block goes first, and the prompt's first last.
                cache[block] = cache.pop(block, None)
            while len(cache) > capacity_blocks:
                cache.popitem(last=False)
        return hits / sum(map(len, prompts))

    overview = dagreplay.inspect(write_trace(*rows))
    sizes = [1, 5, 20, 77, 300, 5000]
    assert list(overview.workload.reuse.at([4 * size for size in sizes])) == pytest.approx(
        list(map(plain_reuse, sizes))
    )
    assert plain_reuse(5000) == pytest.approx(overview.ideal_cache_reuse)
    enough_blocks = -(-overview.cache_tokens_for_share_of_ideal["90%"] // 4)
    assert plain_reuse(enough_blocks - 1) < 0.9 * overview.ideal_cache_reuse <= plain_reuse(enough_blocks)


def test_more_plays_at_a_time_need_a_larger_cache():
    trace = dagreplay.load(synthetic("agents --plays 16 --seed 3"))
    one, many = (dagreplay.inspect(trace, lanes=n).cache_tokens_for_share_of_ideal["90%"] for n in (1, 16))
    assert many > 4 * one


@pytest.mark.parametrize("rows", [SAMPLES["claude code"], [{"input_length": 1, "output_length": 0}]])
def test_the_page_has_its_plots_and_replaces_only_an_earlier_page(cli, rows):
    path = write_lines("trace.jsonl", rows)
    assert [cli("inspect", path, "--out", "page.html").code for _ in range(2)] == [0, 0]
    assert Path("page.html").read_text().count('<div class="chart">') == (7 if len(rows) > 1 else 2)
    assert cli("inspect", path, "--out", path, "--overwrite").code == 2
    assert cli("inspect", FIXTURE, "--out", path).code == 2
    assert dagreplay.inspect(path).plot("tokens").data[0].name == "prompt tokens"
