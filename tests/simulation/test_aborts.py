"""A request whose client has left gives back all that it held."""

import json
import socket
import urllib.request
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dagreplay
from dagreplay.server_files.loading import load_scenario
from graphcore.engine import Release
from graphcore.record import new_record
from sim.clock import DISPATCH, Clock
from tests.simulation.test_batching import random_workload
from tests.support.traces import MS, write_trace


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_after_aborts_at_any_moment_each_request_ends_once_and_no_block_is_held(chance):
    rows, trace_block, config = random_workload(chance)
    graph = dagreplay.load(write_trace(*rows, block_size=trace_block)).graph
    clock, ended = Clock(MS), []
    server = load_scenario(config).start(graph.prompts, {}, clock, ended.append)
    left = set()
    for index, request in enumerate(graph.requests):
        at_ns = chance.randint(1, 40) * MS
        clock.call_at(at_ns, DISPATCH, server.submit, Release(index, request, new_record(request, "p", None)))
        if chance.random() < 0.6:
            left.add(request.id)
            clock.call_at(at_ns + chance.randint(0, 80 * MS), DISPATCH, server.abort, {index})
    clock.run()
    assert sorted(record.request_id for record in ended) == sorted(request.id for request in graph.requests)
    assert {record.request_id for record in ended if record.status != "ok"} <= left
    assert {sample[2:5] for sample in server.sample(clock.now_ns)} == {(0, 0, 0)}


def body(**fields):
    return json.dumps({"messages": [{"content": "hello"}], **fields}).encode()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("pools", [{}, {"prefill.replicas": 1}], ids=["one pool", "two pools"])
def test_serve_frees_the_slot_of_a_request_whose_client_has_left(stream, pools):
    def ask(url, timeout_s):
        with urllib.request.urlopen(f"{url}/v1/chat/completions", body(max_tokens=2), timeout_s) as response:
            return json.load(response)["usage"]["completion_tokens"]

    with dagreplay.serve({"max_sequences": 1, "step": {"base_ms": 5}}, settings=pools) as endpoint:
        endless, address = body(max_tokens=10**6, stream=stream), urlsplit(endpoint.url)
        with socket.create_connection((address.hostname, address.port)) as client:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(endless)}\r\n\r\n"
            client.sendall(head.encode() + endless)
            with pytest.raises(TimeoutError):
                ask(endpoint.url, 0.3)
        assert ask(endpoint.url, 30) == 2
