"""Starts and stops the loopback servers that benchmarks and tests run against."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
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
    command += ["-np", slots, "-c", slots * slot_tokens, "--cache-ram", 0, "--no-ui", "--offline"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            give_up_s = time.monotonic() + _START_TIMEOUT_S
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > give_up_s:
                    raise RuntimeError(f"llama-server did not start: {command}")
                time.sleep(0.1)
            yield url
        finally:
            process.kill()  # It can ignore SIGTERM for many seconds during a prefill.


def _is_healthy(url: str) -> bool:
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=2),
    ):
        return True
    return False
