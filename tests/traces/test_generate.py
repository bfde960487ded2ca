"""`generate`: plays follow their profile, and a profile fitted to a trace gives plays like it."""

import tomllib
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dagreplay
from tests.support.traces import FIXTURE, shared_blocks, write_lines
from tests.traces.samples import SAMPLES

PLAIN = {"subagent_chance": 0, "think_chance": 0, "compact_at_tokens": 0}
S = 10**9


def sessions_of(trace):
    found = {}
    for request in trace.graph.requests:
        found.setdefault(request.session_id, []).append(request)
    return list(found.values())


def fitted(trace, **options):
    dagreplay.generate(like=trace, out="fit.toml", overwrite=True, **options)
    return tomllib.loads(Path("fit.toml").read_text())


def means(trace):
    """By `inspect`, which shares no measuring with the fit."""
    return {name: spread["mean"] for name, spread in dagreplay.inspect(trace).to_dict()["spreads"].items() if spread}


def test_constants_give_exactly_those_plays():
    trace = dagreplay.generate(
        plays=2, turns=3, system_prompt_tokens=640, task_tokens=100, growth_tokens=50, output_tokens=20, tool_s=1.5,
        arrival_gap_s=7, **PLAIN,
    )  # fmt: skip
    assert [play.lead.not_before_ns for play in trace.graph.plays] == [0, 7 * S]
    assert [(r.input_length, r.output_length) for r in trace.graph.requests] == [(740, 20), (810, 20), (880, 20)] * 2
    assert {(e.trigger, e.delay_ns) for r in trace.graph.requests for e in r.edges} == {("completion", 1.5 * S)}
    assert shared_blocks(trace, "task-0:1", "task-0:2") == 810 // 64
    assert shared_blocks(trace, "task-0:2", "task-1:2") == 10


@pytest.mark.parametrize(
    ("written", "statistic", "expected"),
    [
        ("100..300", lambda drawn: np.percentile(drawn, [0, 25, 100]), [100, 150, 300]),
        ("mean=500", lambda drawn: [drawn.mean(), np.median(drawn)], [500, 347]),
        ("mean = 500, sd = 200", lambda drawn: [drawn.mean(), drawn.std()], [500, 200]),
        ("p50=200 p90=800", lambda drawn: np.percentile(drawn, [10, 50, 90]), [50, 200, 800]),
        ({"median": 200, "p90": 800, "max": 900}, lambda drawn: np.percentile(drawn, [50, 95]), [200, 900]),
        ("min=10,p50=40,max=1000", lambda drawn: np.percentile(drawn, [0, 50, 100]), [10, 40, 1000]),
        (np.int64(7), np.unique, [7]),
    ],
)
def test_each_way_to_write_a_distribution_means_what_it_says(written, statistic, expected):
    trace = dagreplay.generate(plays=2000, turns=1, output_tokens=written, **PLAIN)
    assert statistic(np.array([r.output_length for r in trace.graph.requests])) == pytest.approx(expected, rel=0.02)


def test_a_seed_repeats_its_trace_and_another_deals_out_the_same_lengths_anew():
    paths = [Path(f"{n}.jsonl.gz") for n in range(3)]
    traces = [dagreplay.generate(plays=20, turns=5, seed=n // 2, out=path) for n, path in enumerate(paths)]
    assert paths[0].read_bytes() == paths[1].read_bytes() != paths[2].read_bytes()
    first, _, other = ([play.lead.input_length for play in trace.graph.plays] for trace in traces)
    assert first != other
    assert sorted(first) == sorted(other)


def test_changing_the_pauses_leaves_the_lengths_alone():
    first, second = (dagreplay.generate(plays=10, tool_s=pause).graph.requests for pause in (1, "mean=9"))
    assert [(r.input_length, r.output_length) for r in first] == [(r.input_length, r.output_length) for r in second]


def test_a_compaction_comes_before_the_threshold_and_keeps_only_the_system_prompt():
    trace = dagreplay.generate(
        plays=1, turns=8, system_prompt_tokens=640, task_tokens=360, growth_tokens=990, output_tokens=10,
        subagent_chance=0, compact_at_tokens=4000, compact_to_share=0.25,
    )  # fmt: skip
    assert [r.input_length for r in trace.graph.requests] == [1000, 2000, 3000, 4000] * 2
    assert shared_blocks(trace, "task-0:3", "task-0:4") == 10


def test_a_compaction_leaves_no_more_than_its_limit():
    trace = dagreplay.generate(
        plays=1, turns=6, system_prompt_tokens=0, task_tokens=1000, growth_tokens=990, output_tokens=10,
        subagent_chance=0, compact_at_tokens=4000, compact_to_share=0.9, compact_to_max_tokens=500,
    )  # fmt: skip
    assert [r.input_length for r in trace.graph.requests] == [1000, 2000, 3000, 4000, 500, 1500]


@pytest.mark.parametrize(("at_tokens", "rewritten"), [(6100, [6400, 7040]), (10**6, [12_800, 13_440])])
def test_rewrites_fall_on_the_prompts_nearest_to_their_length(at_tokens, rewritten):
    trace = dagreplay.generate(
        plays=1, turns=21, system_prompt_tokens=0, task_tokens=640, growth_tokens=630, output_tokens=10,
        rewrite_chance=0.1, rewrite_at_tokens=at_tokens, **PLAIN,
    )  # fmt: skip
    assert [b.input_length for a, b in pairwise(trace.graph.requests) if not shared_blocks(trace, a.id, b.id)] == (
        rewritten
    )


def test_the_longest_histories_can_get_the_most_growth_and_the_rest_keep_its_distribution():
    def steps(correlation):
        trace = dagreplay.generate(
            plays=200, turns=10, task_tokens="p50=20000 p99=600000", reply_share=0,
            long_growth_correlation=correlation, **PLAIN,
        )  # fmt: skip
        turns = sorted((a.input_length, b.input_length) for s in sessions_of(trace) for a, b in pairwise(s))
        return [after - before for before, after in turns]

    plain, leaning = steps(0), steps(0.15)
    assert sorted(plain) == sorted(leaning)
    assert np.median(leaning[-18:]) > 3 * np.median(plain[-18:])


@pytest.mark.parametrize(("background", "joins"), [(0, 3), (1, 0)])
def test_a_parent_waits_for_its_subagents_unless_they_run_in_the_background(background, joins):
    trace = dagreplay.generate(
        plays=1, turns=2, subagent_chance=1, fan_out=3, subagent_turns=2, background_chance=background
    )
    main, *children = sessions_of(trace)
    assert [len(child) for child in children] == [2] * 6
    assert [child[0].edges[0].parent for child in children] == [main[0].id] * 3 + [main[1].id] * 3
    assert [e.parent for e in main[1].edges if e.relation == "join"] == [child[-1].id for child in children[:joins]]
    assert shared_blocks(trace, children[0][0].id, children[5][1].id) == 4000 // 64
    assert shared_blocks(trace, main[0].id, children[0][0].id) == 0


def test_a_forked_subagent_goes_on_from_its_parents_prompt():
    trace = dagreplay.generate(plays=1, turns=1, subagent_chance=1, fan_out=1, fork_chance=1)
    (parent,), child = sessions_of(trace)
    assert shared_blocks(trace, parent.id, child[0].id) == parent.input_length // 64


CHANCES = st.sampled_from([0, 0.3, 1])
TOKENS = st.sampled_from([0, 1, 64, "0..200", "mean=90", "p50=0 p90=300 max=900"])
CORRELATED = ("turns", "output", "growth", "long_growth", "pause", "revisit")
PROFILES = st.fixed_dictionaries(
    {
        "plays": st.integers(1, 12),
        "seed": st.integers(0, 99),
        "block_tokens": st.sampled_from([1, 16, 64]),
        "compact_at_tokens": st.sampled_from([0, 1, 300, "100..900"]),
        **dict.fromkeys(("compact_to_max_tokens", "rewrite_at_tokens"), st.sampled_from([0, 1, 200])),
        "compact_to_share": st.sampled_from([0, 1, "mean=0.5"]),
        **dict.fromkeys(("turns", "subagent_turns", "fan_out"), st.sampled_from([0, 2, "1..6"])),
        **dict.fromkeys(("system_prompt_tokens", "subagent_system_prompt_tokens"), st.sampled_from([0, 64, 100])),
        **dict.fromkeys(("tool_s", "arrival_gap_s"), st.sampled_from([0, "mean=2"])),
        **{f"{key}_correlation": st.sampled_from([-1, 0, 0.5]) for key in CORRELATED},
        **{
            f"{key}_chance": CHANCES
            for key in ("cached_reply", "think", "subagent", "background", "fork", "rewrite", "revisit")
        },
        **{
            f"{key}_tokens": TOKENS
            for key in ("task", "output", "growth", "redone", "kept", "subagent_task", "revisit_kept", "revisit_task")
        },
        "reply_share": CHANCES,
    }
)


@settings(max_examples=25)
@given(PROFILES)
def test_any_profile_gives_a_valid_trace_that_its_files_repeat_and_that_can_be_fitted(profile):
    trace = dagreplay.generate(out="t.jsonl", overwrite=True, **profile)
    dagreplay.generate(out="p.toml", overwrite=True, **profile)
    assert dagreplay.load("t.jsonl").graph == dagreplay.load("p.toml").graph == trace.graph
    assert len(dagreplay.generate(like=trace).graph.plays) == profile["plays"]


def test_a_fit_recovers_the_profile_that_made_the_trace():
    truth = {
        "system_prompt_tokens": 6400, "think_chance": 0.2, "subagent_chance": 0.05, "background_chance": 0.3,
        "fork_chance": 0.4, "subagent_system_prompt_tokens": 1920, "rewrite_chance": 0.02, "revisit_chance": 0.25,
        "cached_reply_chance": 0.5, "reply_share": 1,
    }  # fmt: skip
    trace = dagreplay.generate(plays=150, turns_correlation=-0.6, compact_at_tokens="50000..70000", fan_out=2, **truth)
    found = fitted(trace)
    assert {key: found[key] for key in truth} == pytest.approx(truth, rel=0.15)
    assert found["turns_correlation"] == pytest.approx(-0.6, abs=0.1)
    assert float(dict(term.split("=") for term in found["compact_at_tokens"].split())["p50"]) == pytest.approx(
        60_000, rel=0.05
    )
    assert means("fit.toml") == pytest.approx(means(trace), rel=0.1)


def prefill_work(trace):
    """New tokens x prompt tokens, for each turn after a session's first."""
    return np.array(
        [
            (b.input_length - 64 * shared_blocks(trace, a.id, b.id)) * b.input_length
            for session in sessions_of(trace)
            for a, b in pairwise(session)
        ]
    )


def test_a_fit_keeps_the_cost_of_rewrites_that_fall_on_long_prompts():
    real = dagreplay.generate(
        plays=40, turns=20, task_tokens="p50=9000 p90=60000", rewrite_chance=0.03, rewrite_at_tokens="60000..120000",
        **PLAIN,
    )  # fmt: skip
    assert prefill_work(dagreplay.generate(like=real, seed=1)).sum() == pytest.approx(prefill_work(real).sum(), rel=0.1)


def test_a_fit_finds_what_growth_and_revisits_depend_on():
    truth = {"long_growth_correlation": 0.2, "revisit_correlation": -0.5}
    real = dagreplay.generate(plays=500, turns=6, revisit_chance=0.5, revisit_kept_tokens="500..3000", **truth, **PLAIN)
    found = fitted(real)
    assert {key: found[key] for key in truth} == pytest.approx(truth, rel=0.3)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_can_be_fitted(name):
    path = write_lines("sample", SAMPLES[name])
    assert len(dagreplay.generate(like=path).graph.plays) == len(dagreplay.load(path).graph.plays)


def test_a_fitted_profile_holds_only_numbers():
    private = dagreplay.generate(plays=5, name="secret-project", model="secret-model", out="secret.jsonl")
    assert "secret" in private.graph.requests[0].id
    found = fitted("secret.jsonl")
    dagreplay.generate(like="secret.jsonl", out="fit.jsonl")
    assert "secret" not in Path("fit.toml").read_text() + Path("fit.jsonl").read_text()
    assert (found["name"], found["model"]) == ("task", "generated")


@pytest.mark.parametrize("seed", [0, 1])
def test_plays_like_the_weka_plays_have_their_load(public_data, seed):
    real = dagreplay.load(public_data / "weka" / "traces")
    wanted, found = means(real), means(dagreplay.generate(like=real, plays=120, seed=seed))
    for name in ("requests_per_play", "prompt_tokens", "new_prompt_tokens", "output_tokens"):
        assert found[name] == pytest.approx(wanted[name], rel=0.15), name


def test_plays_like_mooncakes_have_its_reuse_in_caches_of_each_size(public_data):
    real = dagreplay.load(next((public_data / "mooncake").glob("*.jsonl*")))
    wanted, found = (
        {size.cache_tokens: size.reuse for size in dagreplay.inspect(trace).reuse_by_cache_size}
        for trace in (real, dagreplay.generate(like=real))
    )
    assert len(sizes := wanted.keys() & found.keys()) > 3
    assert [found[size] for size in sizes] == pytest.approx([wanted[size] for size in sizes], abs=0.05)


def test_a_fit_says_how_close_it_came_and_when_it_is_far_off(cli):
    dagreplay.generate(plays=40, out="real.jsonl", turns="1..9", task_tokens="p50=2000 p90=60000 max=100000")
    close = cli("generate", "--like", "real.jsonl", "--plays", 400, "--out", "a.toml")
    assert (close.code, close.out) == (0, "a.toml\n")
    assert "new prompt tokens" in close.err
    assert "note:" not in close.err
    assert "over 20% off" in cli("generate", "--like", "real.jsonl", "--plays", 1, "--out", "b.toml").err
    assert "rests on 2 plays" in cli("generate", "--like", FIXTURE, "--out", "c.toml").err


def test_flags_win_over_the_file_even_when_they_name_a_default(cli):
    Path("p.toml").write_bytes(
        b"\xef\xbb\xbfplays = 3\r\nseed = 5\r\nturns = { min = 2, max = 2 }\r\nsubagent_chance = 0\r\n"
    )
    assert cli("generate", "p.toml", "--plays", 100, "--out", "t.jsonl").code == 0
    assert dagreplay.load("t.jsonl").graph == dagreplay.generate(seed=5, turns=2, subagent_chance=0).graph
    assert "--fan-out has no effect" in cli("generate", "p.toml", "--fan-out", 4, "--out", "u.jsonl").err


def test_profiles_replay_as_traces_and_mix_but_are_not_picked_up_from_a_folder():
    for name in ("chat", "agent"):
        dagreplay.generate(plays=3, turns=2, name=name, out=f"all/{name}.toml")
    run = dagreplay.simulate(["all/chat.toml", "all/agent.toml"], lanes=2)
    assert dagreplay.verify(run)
    assert len(run.plays) == 6
    assert shared_blocks(run.trace, "chat-0:0", "agent-0:0") == 0
    dagreplay.generate("all/chat.toml", out="all/chat.jsonl")
    assert len(dagreplay.load("all").graph.plays) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--turns many", "--turns cannot be 'many'"),
        ("--turns p50=9,p90=3", "must rise"),
        ("--turns p50=9", "needs a mean, or two"),
        ("--turns p50=9,p100=20", "'p100' is none of"),
        ("--turns p50=9,median=10", "twice"),
        ("--task-tokens p50=1,000,p90=2,000", "no comma"),
        ("--tool-s nan", "not a number"),
        ("--think-chance 12", "--think-chance must be a number from 0 to 1"),
        ("--compact-to-share 30000", "is a share"),
        ("--turns 1e9", "over 20,000,000 requests"),
        ("--growth-tokens 1e12", "over 50,000,000 tokens"),
        ("--task-tokens 4e7 --turns 1", "--block-tokens"),
        ("--tool-s 1e14", "too long to count"),
        ("--block-size 16", "--like"),
        ("missing.toml", "missing.toml: No such file"),
        ("bad.toml", "bad.toml: a profile has no key 'output_token'. Did you mean 'output_tokens'?"),
        ("bad.toml", "bad.toml: plays must be a whole number"),
        (f"{FIXTURE}", "use --like"),
        (f"bad.toml --like {FIXTURE}", "Keep one"),
    ],
)
def test_bad_input_is_refused_by_name_and_nothing_is_written(cli, arguments, message):
    Path("bad.toml").write_text('output_token = 3\nplays = "some"\n')
    outcome = cli("generate", *arguments.split(), "--out", "t.jsonl")
    assert outcome.code == 2
    assert message in outcome.err
    assert not Path("t.jsonl").exists()


def test_a_gzipped_profile_is_refused_since_nothing_would_read_it_as_one(cli):
    assert "not gzipped" in cli("generate", "--out", "p.toml.gz").err
    assert not Path("p.toml.gz").exists()


def test_no_file_is_replaced_unasked_and_an_input_never(cli):
    dagreplay.generate(plays=2, turns=2, out="t.jsonl")
    dagreplay.generate(plays=2, turns=2, out="p.toml")
    before = [Path(name).read_bytes() for name in ("t.jsonl", "p.toml")]
    assert "exists" in cli("generate", "--out", "p.toml").err
    assert "is an input" in cli("generate", "p.toml", "--seed", 1, "--out", "p.toml", "--overwrite").err
    assert "is an input" in cli("generate", "--like", "t.jsonl", "--out", "t.jsonl", "--overwrite").err
    assert [Path(name).read_bytes() for name in ("t.jsonl", "p.toml")] == before


@pytest.mark.parametrize("seed", range(3))
def test_even_a_small_example_has_growing_histories_recorded_times_and_both_kinds_of_subagent(seed):
    trace = dagreplay.example_trace(3, turns=4, seed=seed)
    assert [play.id for play in trace.graph.plays] == ["task-0", "task-1", "task-2"]
    sessions = sessions_of(trace)
    assert [len(session) for session in sessions if session[0].session_id.endswith("main")] == [4] * 3
    assert all(a.input_length < b.input_length for session in sessions for a, b in pairwise(session))
    kinds = Counter((e.relation, e.trigger) for r in trace.graph.requests for e in r.edges)
    assert kinds["join", "completion"]
    assert kinds["spawn", "dispatch"]
    assert all(r.recorded_ns and r.not_before_ns for r in trace.graph.requests if r.edges)
