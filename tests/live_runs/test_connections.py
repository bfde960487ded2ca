import os
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

import dagreplay
from benchmarks.connections import agent_ttfts_ms
from benchmarks.servers import distant_referee
from tests.support.processes import started
from tests.support.scripted import stream_bytes
from tests.support.traces import MS, records_of, row, synthetic, write_trace


def trusting(server):
    return {**os.environ, "SSL_CERT_FILE": server.authority_file}


def connect_times_ns(server, trace, *options):
    with started("run", trace, "--url", server.url, "--out", "run", *options, env=trusting(server)) as process:
        assert process.wait() == 0, process.stderr.read()
    return [record["connect_ns"] for record in records_of("run").values()]


def mostly_ready(times_ns):
    """A busy machine may miss one; without sockets opened ahead, every request waits."""
    return times_ns.count(0) > len(times_ns) / 2


@pytest.mark.parametrize("options", [(), ("--workers", 2), ("--fresh-connections",)])
def test_a_socket_to_a_distant_server_is_ready_before_the_deadline(options):
    with distant_referee() as server:
        assert mostly_ready(connect_times_ns(server, synthetic("chains --plays 2 --turns 3 --delay-ms 500"), *options))


def test_neither_a_recorded_agent_nor_its_replay_waits_for_a_connection():
    with distant_referee() as server:
        arguments = "record", "--upstream", server.url, "--journal", "agent.db", "--port", 0
        with started(*arguments, env=trusting(server)) as proxy:
            ttfts_ms = agent_ttfts_ms(proxy.stdout.readline().strip(), 0.3, turns=5)
            proxy.terminate()
            proxy.wait()
        assert min(ttfts_ms) < 180, "the link makes a call on a new connection take three round trips"
        assert mostly_ready(connect_times_ns(server, "agent.db"))


def test_set_up_after_the_dispatch_is_recorded_and_is_no_part_of_ttft():
    with distant_referee("--idle-close-ms", 90, "--close-unused") as server:
        assert max(connect_times_ns(server, synthetic("chains --plays 1 --turns 3 --delay-ms 50"))) > 120 * MS
    run = dagreplay.load_run("run")
    for record in run.records.to_dicts():
        waited_ns = record["first_token_perf_ns"] - record["start_perf_ns"]
        assert record["ttft_ms"] == pytest.approx((waited_ns - record["connect_ns"]) / MS)
    assert run.metrics["ttft_ms"]["max"] == pytest.approx(run.records["ttft_ms"].max())
    assert "connection set-up" in repr(run)
    parts_ns = dagreplay.explain(run).facts["parts_ns"]
    assert parts_ns["connect"] == run.records["connect_ns"].sum()


@pytest.mark.parametrize("closing", [(1,), (200,), (200, "--close-unused")])
def test_a_distant_server_that_closes_idle_sockets_loses_no_request(closing):
    rows = [row(f"{play}", play=f"p{play}", floor=23 * play**1.5) for play in range(20)]
    with distant_referee("--idle-close-ms", *closing) as server:
        connect_times_ns(server, write_trace(*rows))
    assert len(server.replayed) == 20


def test_a_certificate_for_another_name_is_called_that_and_insecure_gets_past_it():
    with distant_referee(host_name="elsewhere.test") as server:
        with started("run", trace := write_trace(row("a")), "--url", server.url, env=trusting(server)) as process:
            assert process.wait() == 2
            error = process.stderr.read()
        assert ("another host name" in error, "--insecure" in error, "SSL_CERT_FILE" in error) == (True, True, False)
        assert dagreplay.run(trace, "run", url=server.url, insecure=True).exit_code == 0
        with dagreplay.record(server.url, "agent.db", insecure=True) as proxy:
            assert dagreplay.run(trace, "proxied", url=proxy.url).exit_code == 0


@contextmanager
def two_thread_server(tls=None):
    """Each connection has a thread to itself for as long as it is open, and a reply takes 200 ms."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            time.sleep(0.2 * ("x-replay-request-id" in self.headers))
            self.send_response(200)
            self.send_header("content-length", len(stream_bytes()))
            self.end_headers()
            self.wfile.write(stream_bytes())

        do_GET = do_POST

    class Server(HTTPServer):
        request_queue_size = 64

        def process_request(self, connection, address):
            threads.submit(self.serve_connection, connection, address)

        def serve_connection(self, connection, address):
            with suppress(OSError), tls.wrap_socket(connection, server_side=True) if tls else connection as ready:
                self.finish_request(ready, address)

    with ThreadPoolExecutor(2) as threads, Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("uses_tls", "workers"), [(False, 1), (False, 2), (True, 1)])
def test_idle_sockets_starve_no_request_and_a_queue_for_threads_stays_in_ttft(uses_tls, workers):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with two_thread_server(tls if uses_tls else None) as url:
        options = {"model": "m", "insecure": True, "stall_s": 10, "workers": workers}
        run = dagreplay.run(synthetic("chains --plays 8 --turns 1"), url=url, **options)
    assert (run.counts["ok"], run.metrics["ttft_ms"]["max"] > 600) == (8, True)
