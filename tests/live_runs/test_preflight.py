import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import trustme
from aiohttp import web

import dagreplay
from benchmarks.servers import free_port, referee
from tests.support.processes import started
from tests.support.scripted import exact, scripted, stream_bytes, streamed
from tests.support.traces import FIXTURE, edge, records_of, row, write_trace


def test_the_chat_template_comes_off_the_end_of_each_prompt():
    trace = write_trace(
        row("long", ids=range(400)), row("shorter than the template"), row("silent", ids=range(32), output=0)
    )
    with referee("--template-tokens", 30) as server:
        run = dagreplay.run(trace, "run", url=server.url)
    assert {e["request_id"]: (e["prompt_tokens"], e["max_tokens"]) for e in server.replayed} == {
        "long": (1570, 1),
        "shorter than the template": (1, 1),
        "silent": (98, 1),
    }
    assert (run.exit_code, records_of("run")["long"]["usage_prompt_tokens"]) == (0, 1600)


@pytest.mark.parametrize(
    ("accepts", "forces", "code"),
    [
        ({"max_tokens", "ignore_eos", "min_tokens"}, "ignore_eos", 0),
        ({"max_tokens", "nvext"}, "nvext", 0),
        ({"max_tokens", "ignore_eos", "min_tokens", "nvext"}, "nvext", 0),
        ({"max_completion_tokens"}, None, 1),
    ],
)
def test_the_body_suits_the_server(cli, accepts, forces, code):
    async def strict(call):
        if unknown := call.body.keys() - accepts - {"model", "messages", "stream", "stream_options"}:
            return web.json_response({"error": f"unknown fields {unknown}"}, status=400)
        return await exact(call) if forces in call.body else streamed("OK", None, 1)

    with scripted(strict) as (url, _):
        result = cli("run", write_trace(row("a", output=9)), "--out", "run", "--url", url)
    assert (result.code, records_of("run")["a"]["status"]) == (code, "ok")
    assert ("cannot be made to give an exact output length" in result.err) == (forces is None)
    assert "Replaying 1 request in 1 play: 4 tokens in, 9 out" in result.err


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ([{"id": "m", "max_model_len": 130}], "--max-context 130"),
        ([{"id": "m", "meta": {"n_ctx": 130}}], "--token-scale"),
        ([{"id": "one"}, {"id": "two"}], "--model"),
    ],
)
def test_a_trace_that_cannot_run_is_refused_before_anything_is_replayed(cli, models, cause):
    with scripted(models=models) as (url, calls):
        result = cli("run", FIXTURE, "--out", "run", "--url", url)
    assert (result.code, cause in result.err, [call for call in calls if call.id], Path("run").exists()) == (
        2,
        True,
        [],
        False,
    )


def test_an_unreachable_endpoint_is_exit_2(cli):
    result = cli("run", FIXTURE, "--url", f"http://127.0.0.1:{free_port()}")
    assert (result.code, "unreachable" in result.err) == (2, True)


def test_headers_models_and_extra_fields_reach_the_server(cli):
    rows = (
        row("a b/\u00e9\r\n", model="big"),
        row("child", edge("a b/\u00e9\r\n", 0, "spawn"), session="c"),
        row("twin", play="q"),
    )
    options = [
        "--model",
        "small",
        "--model-map",
        "big=large",
        "--header",
        "X-Team: search",
        "--extra-body",
        '{"seed": 7}',
    ]
    with scripted() as (url, calls):
        assert cli("run", write_trace(*rows), "--url", url, *options).code == 0
    seen = {call.id: call for call in calls}
    parent, child, twin, probe = (seen[name].request.headers for name in ("a b/\u00e9\r\n", "child", "twin", None))
    assert [seen[name].body["model"] for name in ("a b/\u00e9\r\n", "child")] == ["large", "small"]
    assert (seen["twin"].body["seed"], twin["x-team"], "authorization" in twin) == (7, "search", False)
    assert (
        child["x-dynamo-parent-session-id"]
        == parent["x-session-id"]
        == parent["x-dynamo-session-id"]
        != twin["x-session-id"]
    )
    assert not {"x-session-id", "x-dynamo-session-id"} & {name.lower() for name in probe}


def test_each_session_keeps_to_one_url():
    with scripted() as (first, first_calls), scripted() as (second, second_calls):
        run = dagreplay.run(FIXTURE, "run", url=[first, second], time_scale=0)
    assert run.records.group_by("session_id").agg("replica")["replica"].list.n_unique().to_list() == [1] * 5
    for number, calls in enumerate((first_calls, second_calls)):
        assert {call.id for call in calls if call.id} == set(run.records.filter(replica=number)["request_id"]) != set()


@pytest.mark.parametrize("login", ["", "me:hunter2pass@"])
def test_no_secret_reaches_the_folder_or_the_screen_even_when_echoed(cli, monkeypatch, login):
    monkeypatch.setenv("OPENAI_API_KEY", "someone-elses")
    monkeypatch.setenv("MY_KEY", "sk-very/secret")

    async def echo(call):
        echoed = f"{dict(call.request.headers)} {call.request.raw_path} hunter2pass"
        return (
            web.Response(status=401, text=echoed if login else echoed.replace("hunter2pass", ""))
            if call.id
            else await exact(call)
        )

    with scripted(echo) as (url, calls):
        url = url.replace("://", f"://{login}") + "/v1?token=query%2Bse%2Fcret%3Dx"
        key = [] if login else ["--api-key-env", "MY_KEY"]
        result = cli(
            "run", write_trace(row("a")), "--out", "run", "--url", url, "--header", "X-Auth: header-secret", *key
        )
    authorization = calls[-1].request.headers["authorization"]
    assert authorization.startswith("Basic ") if login else authorization == "Bearer sk-very/secret"
    assert calls[-1].request.query["token"] == "query+se/cret=x"
    everything = result.out + result.err + "".join(path.read_text() for path in Path("run").iterdir())
    assert "HTTP 401" in everything
    for secret in ("cret", "hunter2pass", "someone-elses", authorization.split()[1]):
        assert secret not in everything


def test_https_works_with_a_trusted_certificate_and_only_then():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.send_header("content-length", len(stream_bytes()))
            self.end_headers()
            self.wfile.write(stream_bytes())

        do_GET = do_POST

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        arguments = "run", write_trace(row("a")), "--model", "m", "--url", f"https://127.0.0.1:{server.server_port}"
        with (
            started(*arguments) as untrusting,
            started(*arguments, env={**os.environ, "SSL_CERT_FILE": "ca.pem"}) as trusting,
        ):
            assert (untrusting.wait(), trusting.wait()) == (2, 0)
            assert "SSL_CERT_FILE" in untrusting.stderr.read()
        server.shutdown()
