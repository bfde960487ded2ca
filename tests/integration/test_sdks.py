"""The official SDKs against `serve`, through `record` on llama.cpp, in a replay, and from playback."""

import asyncio
import json
from itertools import count

import pytest
from aiohttp import web

import dagreplay
from benchmarks.servers import llama_server
from live.protocols import PROTOCOLS
from live.reply import Usage
from tests.support.scripted import scripted
from tests.support.traces import FIXTURE

pytestmark = pytest.mark.integration
QUESTIONS = ("Name a colour.", "Name another.", "And a third.")
SYSTEM = "Answer in a few words."


def anthropic_agent(url, questions=QUESTIONS):
    """Like the others, it streams every second turn, and returns its answers."""
    client = pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="sk-test-0123456789", max_retries=0)
    history, answers = [], []
    for number, question in enumerate(questions):
        history.append({"role": "user", "content": question})
        asked = {"model": "smol", "system": SYSTEM, "messages": history, "max_tokens": 16}
        asked["extra_body"] = {"temperature": 0}
        if number % 2:
            with client.messages.stream(**asked) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**asked)
        assert message.usage.output_tokens > 0
        history.append({"role": "assistant", "content": message.content})
        answers.append(message.content[0].text)
    return answers


def openai_client(url, kind="OpenAI"):
    make = getattr(pytest.importorskip("openai"), kind)
    return make(base_url=f"{url}/v1", api_key="sk-test-0123456789", max_retries=0)


def responses_agent(url, questions=QUESTIONS):
    client, history, answers = openai_client(url), [], []
    for number, question in enumerate(questions):
        history.append({"role": "user", "content": question})
        asked = {"model": "smol", "instructions": SYSTEM, "input": history, "max_output_tokens": 16, "temperature": 0}
        if number % 2:
            *_, last_event = client.responses.create(**asked, stream=True)
            response = last_event.response
        else:
            response = client.responses.create(**asked)
        history += response.output
        answers.append(response.output_text)
    return answers


def chat_agent(url, questions=QUESTIONS):
    client, history, answers = openai_client(url), [{"role": "system", "content": SYSTEM}], []
    for number, question in enumerate(questions):
        history.append({"role": "user", "content": question})
        asked = {"model": "smol", "messages": history, "max_tokens": 16, "temperature": 0}
        if number % 2:
            chunks = client.chat.completions.create(**asked, stream=True)
            answers.append("".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices))
        else:
            answers.append(client.chat.completions.create(**asked).choices[0].message.content)
        history.append({"role": "assistant", "content": answers[-1]})
    return answers


def agents_package():
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    return agents


def openai_agents_agent(url, questions=QUESTIONS):
    agents = agents_package()

    async def converse():
        model = agents.OpenAIResponsesModel("smol", openai_client(url, "AsyncOpenAI"))
        settings = agents.ModelSettings(temperature=0, max_tokens=16)
        agent, history, answers = (
            agents.Agent("brief", instructions=SYSTEM, model=model, model_settings=settings),
            [],
            [],
        )
        for number, question in enumerate(questions):
            history.append({"role": "user", "content": question})
            if number % 2:
                result = agents.Runner.run_streamed(agent, history)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, history)
            history = result.to_input_list()
            answers.append(result.final_output)
        return answers

    return asyncio.run(converse())


each_sdk = pytest.mark.parametrize("agent", [anthropic_agent, responses_agent, chat_agent, openai_agents_agent])


@each_sdk
def test_an_sdk_works_against_a_simulated_server(agent):
    with dagreplay.serve(settings={"step.base_ms": 1}) as server:
        assert agent(server.url) == [" word" * 16] * 3


def test_the_sdks_stream_helpers_and_token_counts_work_against_a_simulated_server():
    with dagreplay.serve(settings={"step.base_ms": 1}) as server:
        with openai_client(server.url).responses.stream(model="m", input="one two", max_output_tokens=3) as stream:
            assert stream.get_final_response().output_text == " word" * 3
        client = pytest.importorskip("anthropic").Anthropic(base_url=server.url, api_key="none")
        counted = client.messages.count_tokens(model="m", system="one", messages=[{"role": "user", "content": "two"}])
    assert counted.input_tokens == 2


@each_sdk
def test_an_sdk_is_recorded_on_llama_cpp_replayed_and_rerun_with_no_upstream(llama, agent):
    with llama_server(*llama, slots=1) as url, dagreplay.record(url, "agent.db") as proxy:
        answers = agent(proxy.url)
    overview, requests = dagreplay.inspect("agent.db"), dagreplay.load("agent.db").graph.requests
    assert (overview.plays, overview.edges, all(answers)) == (1, {"sequence": 2}, True)
    assert [call.output for call in dagreplay.show("agent.db").calls] == answers
    assert [request.reply_tokens > 0 for request in requests] == [False, True, True]
    # A new server, so that the same calls meet the same cache and greedy decoding repeats itself.
    with llama_server(*llama, slots=1) as url:
        run = dagreplay.run("agent.db", "run", url=url)
    assert (run.exit_code, "3 same" in repr(dagreplay.compare("agent.db", run))) == (0, True)
    with dagreplay.serve(journal="agent.db") as playback:
        assert agent(playback.url) == answers
        with pytest.raises(Exception, match=r"was not recorded.*differs at .*character 8"):
            agent(playback.url, ["Name a fruit."])


def test_synthetic_load_on_llama_cpp_is_exact_where_it_can_be_forced(llama):
    with llama_server(*llama) as url:
        forced = dagreplay.run(FIXTURE, "forced", url=url, endpoint="responses", time_scale=0).records
        capped = dagreplay.run(
            FIXTURE, "capped", url=url, endpoint="messages", time_scale=0, loose_lengths=True
        ).records
    for records in (forced, capped):
        assert records["usage_prompt_tokens"].to_list() == records["input_length"].to_list()
    assert forced["usage_completion_tokens"].to_list() == forced["output_length"].clip(1).to_list()
    assert (capped["usage_completion_tokens"] <= capped["output_length"].clip(1)).all()


@pytest.mark.parametrize("server_keeps_state", [False, True])
def test_the_agents_sdks_subagents_and_handoff_are_one_play_that_plays_back(server_keeps_state):
    agents, serials = agents_package(), count(10**12)

    async def scripted_model(call):
        """The small model on llama.cpp cannot call tools."""
        body, writer = call.body, PROTOCOLS["responses"].writer("m")
        role, last = body["instructions"], body["input"][-1]
        await asyncio.sleep(0.05)
        wanted = [("helper", {"input": f"Check the {part} for faults."}) for part in ("parser", "cache")]
        wanted = [] if role != "Lead." else wanted if "role" in last else [("transfer_to_closer", {})]
        whole = writer.whole(f"As to '{last.get('content')}': all is well.", Usage(50, 9, 0))
        whole["output"] += [
            {"type": "function_call", "call_id": f"call_{next(serials)}", "name": name, "arguments": json.dumps(given)}
            for name, given in wanted
        ]
        return web.json_response(whole)

    async def review(url):
        model = agents.OpenAIResponsesModel("m", openai_client(url, "AsyncOpenAI"))
        helper, closer = (agents.Agent(name, instructions=name, model=model) for name in ("helper", "closer"))
        tools = [helper.as_tool("helper", "Does one task.")]
        lead = agents.Agent("lead", instructions="Lead.", model=model, tools=tools, handoffs=[closer])
        result = await agents.Runner.run(lead, "Review the code.", auto_previous_response_id=server_keeps_state)
        return result.last_agent.name, result.final_output

    with scripted(scripted_model) as (url, calls), dagreplay.record(url, "agent.db") as proxy:
        outcome = asyncio.run(review(proxy.url))
    overview = dagreplay.inspect("agent.db")
    assert (outcome[0], "previous_response_id" in calls[-1].body) == ("closer", server_keeps_state)
    assert (overview.plays, overview.sessions, overview.edges) == (1, 3, {"sequence": 2, "spawn": 2, "join": 2})
    with dagreplay.serve(journal="agent.db") as playback:
        assert asyncio.run(review(playback.url)) == outcome
    assert (playback.counts.answered, playback.counts.refused) == (5, 0)
