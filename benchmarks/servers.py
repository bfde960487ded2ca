"""Starts and stops the loopback servers that benchmarks and tests run against."""

import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import trustme

_START_TIMEOUT_S = 120


@contextmanager
def announcing_server(command: Sequence[object]) -> Iterator[str]:
    """A process that prints its URL as its first line, and stops on SIGTERM."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


@attrs.define
class Referee:
    url: str = ""
    authority_file: str = ""
    log: list[dict[str, Any]] = attrs.Factory(list)
    """Every POST that it saw. Filled in when it stops."""

    @property
    def replayed(self) -> list[dict[str, Any]]:
        return [entry for entry in self.log if entry["request_id"]]


@contextmanager
def referee(*arguments: object, prefix: Sequence[str] = ()) -> Iterator[Referee]:
    with tempfile.TemporaryDirectory() as folder:
        log, server = Path(folder, "log.jsonl"), Referee()
        script = Path(__file__).with_name("referee.py")
        with announcing_server([*prefix, sys.executable, script, "--log", log, *arguments]) as server.url:
            yield server
        server.log = [json.loads(line) for line in log.read_text().splitlines()]


@contextmanager
def distant_referee(*arguments: object, host_name: str = "127.0.0.1") -> Iterator[Referee]:
    """A referee over TLS, 60 ms away. `authority_file` is for SSL_CERT_FILE."""
    with tempfile.TemporaryDirectory() as folder:
        authority, pem = trustme.CA(), Path(folder, "server.pem")
        authority.issue_cert(host_name).private_key_and_cert_chain_pem.write_to_path(pem)
        with referee("--tls-pem", pem, *arguments) as server:
            link = [sys.executable, Path(__file__).with_name("slow_link.py"), server.url.rpartition(":")[2]]
            with announcing_server(link) as port:
                server.url, server.authority_file = f"https://127.0.0.1:{port}", str(Path(folder, "ca.pem"))
                authority.cert_pem.write_to_path(server.authority_file)
                yield server


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def llama_server(program: str, model: str, *, slots: int = 4, slot_tokens: int = 2048) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program, "-m", model, "-a", "smol", "--host", "127.0.0.1", "--port", port, "-t", 1]
    command += ["-np", slots, "-c", slots * slot_tokens, "--cache-ram", 0, "--no-ui", "--offline", "--metrics"]
    with polled_server(command, lambda: fetch(f"{url}/health") is not None):
        yield url


@contextmanager
def polled_server(
    command: Sequence[object], is_ready: Callable[[], bool], env: Mapping[str, str] | None = None
) -> Iterator[None]:
    """A process that does not announce itself, so it is asked until it is ready."""
    arguments = list(map(str, command))
    with tempfile.TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log, env=env) as process:
        try:
            give_up_s = time.monotonic() + _START_TIMEOUT_S
            while not is_ready():
                if process.poll() is not None or time.monotonic() > give_up_s:
                    log.seek(0)
                    last_words = log.read()[-2000:].decode(errors="replace")
                    raise RuntimeError(f"This did not start: {shlex.join(arguments)}\n{last_words}")
                time.sleep(0.1)
            yield
        finally:
            process.kill()  # llama-server can ignore SIGTERM for many seconds during a prefill.


def fetch(url: str) -> bytes | None:
    """The body, or None if the server is not there or refuses."""
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2) as reply:
        return bytes(reply.read())
    return None
