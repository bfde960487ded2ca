"""Real files of each format, against counts that were made without dagreplay."""

import pytest

import dagreplay

# Plays, sessions where the file declares them, requests, and tokens in and out where it has usage.
COUNTS = {
    "logs/claude-code/compaction": (1, 2, 9, 972_766, 6213),
    "logs/claude-code/subagent": (1, 2, 8, 193_848, 1911),
    "logs/claude-code/v2.1.157": (1, 1, 10, 418_193, 9423),
    "logs/codex/rollout-0.114.jsonl": (1, 1, 9, 95_819, 1912),
    "logs/codex/rollout-0.66.jsonl": (1, 1, 7, 26_740, 408),
    "logs/weka-variants/first-release.json": (1, 2, 10, 1_035_164, 2144),
    "logs/weka-variants/neon-zero-input.json": (1, None, 24, 480_825 + (385 + 393) * 64, 5688),  # Two have `in` 0.
    "logs/weka-variants/v6-global-scope.json": (1, None, 40, 1_445_120, 17_575),
    "logs/tracelab/round_trace.jsonl": (2, 2, 19, 514_012, 11_335),
    "logs/otel/flat-multi_agent_research.json": (1, None, 12, None, None),
    "logs/otel/flat-prefix_sharing_example.json": (4, 4, 7, 1065, 280),
    "logs/otel/tempo-adk-agent.json": (1, 1, 2, 4648, 129),
    "logs/azure/code.csv": (500, 500, 500, 1_081_658, 12_040),
    "logs/azure/conv.csv": (500, 500, 500, 467_684, 132_536),
    "logs/burstgpt/burstgpt_1-head.csv": (3, 3, 3, 1976, 524),
    "logs/burstgpt/burstgpt_3-head.csv": (2, 2, 2, 942, 475),
    "logs/bailian/thinking-first-row.jsonl": (1, 1, 1, 502, 1494),
    "faults/weka/failed.json": (1, 2, 3, 394, 15),
    "faults/weka/global.jsonl": (2, 2, 4, 660, 20),
    "faults/weka/no_scope.json": (1, 1, 2, 330, 10),
    "faults/weka/null_type.json": (1, 2, 3, 394, 15),
    "faults/weka/subagent_first.json": (1, 2, 2, 264, 10),
    "faults/weka/zero_in.json": (1, 1, 3, 458, 15),
}


@pytest.mark.parametrize("name", COUNTS)
def test_each_sample_gives_its_counts_draws_no_note_simulates_and_verifies(public_data, name):
    found = dagreplay.inspect(trace := dagreplay.load(public_data / name))
    ours = found.plays, found.sessions, found.requests, found.input_tokens, found.output_tokens
    assert tuple(expected and count for count, expected in zip(ours, COUNTS[name], strict=True)) == COUNTS[name]
    assert trace.notes == trace.estimates
    run = dagreplay.simulate(trace, "run")
    assert (run.counts["ok"], bool(dagreplay.verify(run))) == (found.requests, True)


def test_raw_logs_give_the_times_that_tracelab_found_in_them(public_data):
    def calls(*names):
        trace = dagreplay.load([public_data / "logs" / name for name in names])
        return [
            (r.input_length, r.output_length, r.recorded_ns, [e.delay_ns for e in r.edges], trace.pauses[r.id])
            for r in trace.graph.requests
        ]

    assert calls("codex/rollout-0.114.jsonl", "claude-code/v2.1.157") == calls("tracelab/round_trace.jsonl")
