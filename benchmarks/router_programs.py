"""Starts the real routers, each in front of workers that stand for one simulated server."""

import json
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks.measure import DAGREPLAY
from benchmarks.servers import announcing_server, fetch, free_port, polled_server
from dagreplay.serving.endpoint import MODEL_NAME

_LOOPBACK = "127.0.0.1"
_DYNAMO_HOSTS = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")


@contextmanager
def sglang_router(python: str, server: Mapping[str, Any], *options: object) -> Iterator[str]:
    """With a `dagreplay serve` for each of the server's replicas."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as workers:
        (file := Path(folder, "worker.toml")).write_text(tomlkit.dumps({**server, "replicas": 1}))
        serve = [*DAGREPLAY, "serve", "--port", 0, "--server", file]
        urls = [workers.enter_context(announcing_server(serve)) for _ in range(server["replicas"])]
        url = f"http://{_LOOPBACK}:{(port := free_port())}"
        command = [python, "-m", "sglang_router.launch_router", "--host", _LOOPBACK, "--port", port]
        command += ["--prometheus-host", _LOOPBACK, "--prometheus-port", free_port(), "--worker-urls", *urls]

        def has_all_workers() -> bool:
            return bool(json.loads(fetch(f"{url}/readiness") or "{}").get("healthy_workers") == len(urls))

        with polled_server([*command, *options], has_all_workers):
            yield url


@contextmanager
def dynamo_router(python: str, server: Mapping[str, Any], tokenizer: Path) -> Iterator[str]:
    """With Dynamo's own mock workers, since the router needs their cache events. They get the server's step times."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Dynamo listens on every interface. Run this in a network namespace with only loopback.")
    engine = {
        "num_gpu_blocks": server["kv_blocks"],
        "block_size": server["block_tokens"],
        "max_model_len": server["context_tokens"],
        "timing_model": {"type": "fixed", **server["step"]},
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "engine.json")).write_text(json.dumps({"engine": engine}))
        env = os.environ | dict.fromkeys(_DYNAMO_HOSTS, _LOOPBACK)
        env |= {"DYN_FILE_KV": str(Path(folder, "discovery")), "HF_HUB_OFFLINE": "1"}
        url = f"http://{_LOOPBACK}:{(port := free_port())}"
        frontend = [python, "-m", "dynamo.frontend", "--discovery-backend", "file", "--router-mode", "kv"]
        frontend += ["--http-host", _LOOPBACK, "--http-port", str(port)]
        mocker = [python, "-m", "dynamo.mocker", "--discovery-backend", "file", "--model-path", tokenizer]
        mocker += ["--model-name", MODEL_NAME, "--num-workers", server["replicas"], "--extra-engine-args", file]

        def has_all_workers() -> bool:
            instances = json.loads(fetch(f"{url}/health") or "{}").get("instances", [])
            workers = sum(instance["endpoint"] == "generate" for instance in instances)
            return workers == server["replicas"] and MODEL_NAME.encode() in (fetch(f"{url}/v1/models") or b"")

        with (
            polled_server(frontend, lambda: fetch(f"{url}/v1/models") is not None, env),
            polled_server(mocker, has_all_workers, env),
        ):
            yield url
