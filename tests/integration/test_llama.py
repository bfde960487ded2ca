import json

import pytest

import dagreplay
from benchmarks.servers import llama_server
from tests.support.traces import FIXTURE

pytestmark = pytest.mark.integration


def assert_exact(run):
    records = run.records
    assert (run.exit_code, bool(dagreplay.verify(run))) == (0, True)
    assert records["usage_prompt_tokens"].to_list() == records["input_length"].to_list()
    assert records["usage_completion_tokens"].to_list() == records["output_length"].clip(1).to_list()
    assert records["usage_cached_tokens"].null_count() == 0
    assert run.metrics["cache_reuse"] > 0.1


@pytest.mark.parametrize("options", [{}, {"endpoint": "completions", "prompts": "tokens"}])
def test_the_acceptance_graph_replays_with_exact_usage(llama, options):
    with llama_server(*llama) as url:
        assert_exact(dagreplay.run(FIXTURE, "run", url=url, **options))


def test_the_queue_of_a_real_server_is_scraped(llama):
    with llama_server(*llama, slots=1) as url:
        load = dagreplay.run(FIXTURE, "run", url=url, time_scale=0, scrape_s=0.1).server_load
    assert (load["running"].max(), load["waiting"].max() >= 1, load["kv_used"].count()) == (1, True, 0)


def test_a_shrunk_real_play_replays_with_exact_usage(llama, public_data):
    with llama_server(*llama) as url:
        assert_exact(
            dagreplay.run(public_data / "weka/traces/trace_0489.json", "run", url=url, token_scale=0.01, time_scale=0)
        )


def test_a_trace_beyond_the_slots_context_is_refused(llama):
    with llama_server(*llama) as url, pytest.raises(dagreplay.InputError, match="--max-context 2048"):
        dagreplay.run(FIXTURE, "run", url=url, token_scale=20)


def test_a_recorded_tool_using_agent_replays_with_identical_inputs(llama):
    pytest.importorskip("openai")
    from examples.tool_agent import run_agent

    with llama_server(*llama, slots=1) as url, dagreplay.record(url, "agent.db") as proxy:
        sent = run_agent(f"{proxy.url}/v1", "smol")
    # A new server, so that the same calls meet the same cache and greedy decoding repeats itself.
    with llama_server(*llama, slots=1) as url, dagreplay.record(url, "replay.db") as witness:
        run = dagreplay.run("agent.db", "run", url=witness.url, lanes=1)

    def inputs(journal):
        bodies = (json.loads(call.body()) for call in dagreplay.load(journal).graph.recorded.values())
        return [{key: value for key, value in body.items() if not key.startswith("stream")} for body in bodies]

    assert inputs("agent.db") == inputs("replay.db")
    assert [body["messages"] for body in inputs("replay.db")] == sent
    assert any(message["role"] == "tool" for message in sent[-1])
    verdicts = dagreplay.compare("agent.db", run).to_dict()["outputs"][0]["verdicts"]
    assert (run.exit_code, len(run.graph.plays), len(verdicts)) == (0, 1, len(sent))
    assert set(verdicts.values()) == {"same"}
