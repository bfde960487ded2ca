"""Calls that real agent clients made, against the graphs that they truly had."""

import gzip
import json
from itertools import pairwise
from pathlib import Path

from multidict import CIMultiDict

import dagreplay
from dagreplay.journal.store import Store
from dagreplay.proxy.observation import Observation
from dagreplay.proxy.recorder import Recorder
from dagreplay.proxy.tally import Tally
from live.protocols import protocol_at


def record(calls, path):
    """As the proxy does, on the capture's own clock."""
    store, clock_ns, open_calls = Store(path), [0], {}
    recorder = Recorder(store, Tally())
    for at_s, moment, number in sorted(
        (call[key], key, call["call"]) for call in calls for key in ("start_s", "end_s")
    ):
        call, clock_ns[0] = calls[number], round((1 + at_s) * 1e9)
        protocol = protocol_at(call["path"].partition("?")[0])
        if moment == "start_s":
            body, headers = json.dumps(call["body"]).encode(), CIMultiDict(call["headers"])
            committed = recorder.commit(str(number), protocol, body, headers, clock_ns[0])
            open_calls[number] = committed, Observation(protocol, lambda: clock_ns[0])
            continue
        committed, observation = open_calls[number]
        observation.begin_reply(200, None)
        events = [f"data: {json.dumps(e['data'])}\n\n" for e in call.get("events", []) if e["data"] != "[DONE]"]
        observation.feed(("".join(events) or json.dumps(call["reply"])).encode(), at_eof=True)
        if state := observation.reply.server_state():
            recorder.remember(committed, state, [])
        recorder.conclude(committed, *observation.outcome(committed.details), [])
    store.close()


def test_real_clients_get_exactly_their_true_graphs(public_data):
    captures = sorted((public_data / "agents").glob("*.jsonl.gz"))
    assert captures
    for capture in captures:
        truth = json.loads(capture.with_name(capture.name.replace(".jsonl.gz", ".truth.json")).read_text())
        record([json.loads(line) for line in gzip.decompress(capture.read_bytes()).splitlines()], Path(capture.stem))
        graph = dagreplay.load(capture.stem).graph
        expected = {(a, b, "sequence") for turns in truth["sessions"].values() for a, b in pairwise(turns)}
        expected |= {(spawn["after_call"], spawn["first_call"], "spawn") for spawn in truth["spawns"]}
        expected |= {(join["last_call"], join["before_call"], "join") for join in truth["joins"]}
        found = {(int(e.parent), int(r.id), e.relation) for r in graph.requests for e in r.edges}
        assert (capture.name, found, len(graph.plays)) == (capture.name, expected, truth["plays"])
