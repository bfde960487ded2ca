import json
import urllib.error
import urllib.request

import pytest

import dagreplay
from benchmarks.servers import announcing_server
from tests.support.processes import COMMAND
from tests.support.traces import FIXTURE, records_of


def post(url, **body):
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        return json.load(response)


@pytest.mark.parametrize("options", [{}, {"endpoint": "completions", "prompts": "tokens"}])
def test_a_served_model_caches_as_the_simulated_one_does(options):
    with announcing_server([*COMMAND, "serve", "--port", 0, "--set", "step.base_ms=1"]) as url:
        assert url.startswith("http://127.0.0.1:")
        assert dagreplay.run(FIXTURE, "live", url=url, time_scale=0, **options).exit_code == 0
    dagreplay.simulate(FIXTURE, "sim")
    live, sim = (
        sorted(record["usage_cached_tokens"] for record in records_of(folder).values()) for folder in ("live", "sim")
    )
    assert live == sim == [0, 0, *[64] * 7]


def test_a_served_reply_takes_no_less_than_its_model_says():
    with dagreplay.serve("fixed", settings={"ttft_ms": 30, "itl_ms": 5, "tail_ms": 20}) as endpoint:
        records = dagreplay.run(FIXTURE, "run", url=endpoint.url, time_scale=0).records
    assert records["ttft_ms"].min() >= 30
    assert (records["time_to_eof_ms"] >= 50 + 5 * (records["output_length"] - 1)).all()


def test_unstreamed_replies_work_and_bad_requests_get_a_400():
    with dagreplay.serve(settings={"context_tokens": 50}) as endpoint:
        reply = post(endpoint.url, messages=[{"content": "one two"}, {"content": [{"text": "three"}]}], max_tokens=2)
        assert (reply["usage"]["prompt_tokens"], len(reply["choices"][0]["message"]["content"].split())) == (3, 2)
        for body in ({}, {"messages": 3}, {"messages": [{"content": "x"}], "max_tokens": 50}):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post(endpoint.url, **body)


def test_a_port_in_use_is_a_clear_error():
    with dagreplay.serve() as first, pytest.raises(dagreplay.InputError, match="--port 0"):
        dagreplay.serve(port=int(first.url.rpartition(":")[2]))
