"""What clients may expect of `serve` and `record` as servers."""

import json
import socket

import pytest

import dagreplay
from tests.recording.wire import ask
from tests.support.processes import started

INSTANT = {"ttft_ms": 0, "itl_ms": 0}


def respond(url, **fields):
    status, reply = ask(url, "responses", max_output_tokens=3, **fields)
    if status != 200:
        return status
    return json.loads(reply.rpartition(b"data: ")[2])["response"] if fields.get("stream") else json.loads(reply)


def test_a_simulated_server_counts_the_responses_that_a_call_goes_on_from():
    with dagreplay.serve("fixed", settings=INSTANT) as server:
        first = respond(server.url, input="one two", instructions="Not inherited.", stream=True)
        second = respond(server.url, input="three", previous_response_id=first["id"])
        third = respond(server.url, input=[{"role": "user", "content": "four"}], previous_response_id=second["id"])
        unstored = respond(server.url, input="one", store=False)
        assert [response["usage"]["input_tokens"] for response in (first, second, third)] == [4, 6, 10]
        for state in ({"previous_response_id": unstored["id"]}, {"conversation": "c"}):
            assert respond(server.url, input="two", **state) == 400
        assert respond(server.url, input=7, previous_response_id=first["id"]) == 400


def test_a_simulated_server_forgets_its_oldest_responses(monkeypatch):
    monkeypatch.setattr("dagreplay.serving.stored_responses._MOST_BYTES", 1000)
    with dagreplay.serve("fixed", settings=INSTANT) as server:
        oldest, *_, latest = (respond(server.url, input="one")["id"] for _ in range(5))
        assert respond(server.url, input="two", previous_response_id=oldest) == 400
        assert respond(server.url, input="two", previous_response_id=latest)["usage"]["input_tokens"] == 5


@pytest.mark.parametrize("line", [b"authorization: Bearer sk-0123456789\r", b"authorization sk-0123456789"])
def test_a_request_that_is_not_http_is_named_without_its_key(line):
    """A key that was read from a file with Windows line ends makes one."""
    with (
        dagreplay.serve() as server,
        started("record", "--upstream", server.url, "--journal", "j.db", "--port", 0) as process,
    ):
        port = int(process.stdout.readline().rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"POST /v1/messages HTTP/1.1\r\nhost: h\r\n%b\r\n\r\n" % line)
            assert b" 400 " in client.recv(100)
        process.terminate()
        said = process.communicate()[1]
    assert ("is not valid HTTP" in said, "sk-0123" in said) == (True, False)
