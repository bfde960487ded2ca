"""What recording costs, how fast a large journal loads, and whether a recorded graph predicts a slower server."""

import argparse
import http.client
import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, closing
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any

from multidict import CIMultiDict

import dagreplay
from benchmarks.measure import DAGREPLAY, heading, measure, row
from benchmarks.servers import announcing_server
from dagreplay.journal.store import Store
from dagreplay.proxy.observation import Observation
from dagreplay.proxy.recorder import Recorder
from dagreplay.proxy.tally import Tally
from examples.fan_out_agent import run_agent
from graphcore.units import s_to_ns
from live.protocols import PROTOCOLS
from live.words import WORDS

_chance = random.Random(0)


def prose(sentences: int) -> str:
    return " ".join(" ".join(_chance.choices(WORDS, k=_chance.randint(5, 14))) + "." for _ in range(sentences))


def proxy_overhead() -> None:
    """A conversation that grows by a kilobyte a turn, sent in turn to the server and through the proxy."""

    def first_token_ms(connection: http.client.HTTPConnection, path: str, body: bytes) -> float:
        start_s = time.perf_counter()
        connection.request("POST", f"/v1{path}", body, {"authorization": "Bearer sk-0123456789abcdef"})
        response = connection.getresponse()
        while b'" word"' not in response.readline():
            pass
        took_ms = 1000 * (time.perf_counter() - start_s)
        response.read()
        time.sleep(0.005)
        return took_ms

    serve = [*DAGREPLAY, "serve", "--port", 0, "--server", "fixed", "--set", "ttft_ms=0", "--set", "itl_ms=0"]
    with (
        announcing_server(serve) as direct_url,
        announcing_server([*DAGREPLAY, "record", "--upstream", direct_url, "--journal", "p.db", "--port", 0]) as url,
        closing(http.client.HTTPConnection(direct_url.removeprefix("http://"))) as direct,
        closing(http.client.HTTPConnection(url.removeprefix("http://"))) as proxied,
    ):
        for protocol in (PROTOCOLS["chat"], PROTOCOLS["messages"], PROTOCOLS["responses"]):
            added_ms = []
            for turns in (4, 100):
                history, times_ms = [{"role": "user", "content": prose(20)} for _ in range(turns - 1)], []
                for _ in range(300):
                    fields = {protocol.history_key: [*history, {"role": "user", "content": prose(20)}]}
                    body = json.dumps({"model": "m", "stream": True, **fields}).encode()
                    times_ms.append([first_token_ms(way, protocol.path, body) for way in (proxied, direct)])
                through, straight = map(median, zip(*times_ms, strict=True))
                added_ms.append(f"{through - straight:.2f}")
            row(
                f"What `record` adds to the first token, {protocol.name}, 4 KB / 100 KB, p50",
                " / ".join(added_ms) + " ms",
            )


def agent_calls(task: str, at_s: float, ids: Iterator[int], *, depth: int = 0) -> list[tuple[float, Any, Any]]:
    """Each call's start, body and reply. One turn in six of a root hands two tasks to subagents."""
    tools = [{"type": "function", "function": {"name": name}} for name in ("shell", "delegate")[: 2 - depth]]
    history: list[Any] = [
        {"role": "system", "content": f"You are agent {depth}. " * 50},
        {"role": "user", "content": task},
    ]
    calls = []
    for turns_left in reversed(range(5 if depth else 18)):
        delegates = not depth and turns_left % 6 == 3
        tasks = {f"call_{next(ids):020}": prose(3 if delegates else 1) for _ in range(bool(turns_left) + delegates)}
        tool_calls = [
            {"id": name, "function": {"name": "shell", "arguments": json.dumps({"input": text})}}
            for name, text in tasks.items()
        ]
        reply = {"role": "assistant", "content": prose(2 if tasks else 10), "tool_calls": tool_calls}
        calls.append((at_s, {"model": "m", "tools": tools, "messages": list(history)}, reply))
        history.append(reply)
        children = [agent_calls(text, at_s + 1.01, ids, depth=1) for text in tasks.values() if delegates]
        results = [child[-1][2]["content"] for child in children] or [prose(15)]
        history += [{"role": "tool", "tool_call_id": n, "content": r} for n, r in zip(tasks, results, strict=False)]
        calls += [call for child in children for call in child]
        at_s = calls[-1][0] + 1.5
    return calls


def write_journal(path: Path, total: int) -> None:
    """Through the proxy's own recorder, without HTTP. About 60 agents run at once, and send no session header."""
    store, chat, ids = Store(path), PROTOCOLS["chat"], count()
    recorder, clock_ns = Recorder(store, Tally()), [0]
    calls = (call for play in count() for call in agent_calls(prose(4), 1 + play, ids))
    for number, (at_s, body, message) in enumerate(islice(calls, total)):
        clock_ns[0] = s_to_ns(at_s)
        call = recorder.commit(f"call-{number}", chat, json.dumps(body).encode(), CIMultiDict(), clock_ns[0])
        observation = Observation(chat, lambda: clock_ns[0])
        observation.begin_reply(200, None)
        clock_ns[0] += s_to_ns(1)
        usage = {"prompt_tokens": 150 * len(body["messages"]), "completion_tokens": 60}
        reply = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
        observation.feed(json.dumps(reply).encode(), at_eof=True)
        recorder.conclude(call, *observation.outcome(call.details), [])
    store.close()


def load_time(total: int) -> None:
    write_journal(path := Path("large.db"), total)
    cost = measure([*DAGREPLAY, "inspect", path])
    size = f"{total:,} recorded calls ({path.stat().st_size / 2**20:,.0f} MB)"
    row(f"`inspect` of {size}, every edge inferred", f"{cost.seconds:.1f} s, {cost.peak_mb:,.0f} MB")


def fan_out_prediction(ttft_ms: float = 50, itl_ms: float = 5) -> tuple[float, float]:
    """The seconds that a simulation predicts, and that the agent then takes, on a server ten times slower."""
    fast, slow = ({"ttft_ms": factor * ttft_ms, "itl_ms": factor * itl_ms} for factor in (1, 10))
    with dagreplay.serve("fixed", settings=fast) as server, dagreplay.record(server.url, "fan-out.db") as proxy:
        run_agent(f"{proxy.url}/v1", "m")
    predicted_s = dagreplay.simulate("fan-out.db", server="fixed", settings=slow).metrics["duration_s"]
    with dagreplay.serve("fixed", settings=slow) as server:
        start_s = time.perf_counter()
        run_agent(f"{server.url}/v1", "m")
        return predicted_s, time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    calls = parser.parse_args().calls
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        heading("Case", "Result")
        proxy_overhead()
        load_time(calls)
        predicted_s, real_s = fan_out_prediction()
        row("A fan-out on a server ten times slower: simulated, real", f"{predicted_s:.2f} s, {real_s:.2f} s")


if __name__ == "__main__":
    main()
