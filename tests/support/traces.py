"""Small traces, written as a user's files."""

import json
from pathlib import Path

from benchmarks.make_trace import make_trace

DATA = Path(__file__).parent.parent / "data"
FIXTURE = DATA / "fixture.jsonl"
MS = 1_000_000


def header(block_size=4):
    source = {"format": "test", "digest": "1"}
    return {
        "schema": "dynamo.agentic_mooncake",
        "version": 2,
        "block_size": block_size,
        "hash_id_scope": "local",
        "source": source,
    }


def edge(parent, delay_ms=0, relation="sequence", trigger="completion"):
    return {"request_id": parent, "trigger": trigger, "delay_ms": delay_ms, "relation": relation}


def row(request_id, *edges, play="p", session="s", floor=0, ids=(1,), tokens=None, output=1, **extra):
    return {
        "request_id": request_id,
        "play_id": play,
        "session_id": session,
        "model": "m",
        "input_length": tokens or 4 * len(ids),
        "output_length": output,
        "hash_ids": list(ids),
        "not_before_ms": floor,
        "dependencies": list(edges),
        **extra,
    }


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return Path(path)


def write_trace(*rows, name="trace.jsonl", block_size=4):
    return write_lines(name, [header(block_size), *rows])


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def records_of(folder):
    return {record["request_id"]: record for record in read_lines(Path(folder, "records.jsonl"))}


def synthetic(arguments, name="synthetic.jsonl"):
    return make_trace(Path(name), arguments)


def long_fixture():
    """The acceptance graph with prompts of 124,480 tokens, shared within each play but for the last block."""
    head, *rows = read_lines(FIXTURE)
    for item in rows:
        first, last = item["hash_ids"]
        item.update(input_length=124_480, hash_ids=[*range(first * 10_000, first * 10_000 + 1944), last])
    return write_lines("long.jsonl", [head, *rows])


def edges_of(trace):
    """For each request: (parent, relation, trigger, delay in ms), sorted."""
    return {
        r.id: sorted((e.parent, e.relation, e.trigger, e.delay_ns / MS) for e in r.edges) for r in trace.graph.requests
    }


def shared_blocks(trace, first, second):
    graph = trace.graph

    def blocks(request_id):
        return [
            n for span in graph.prompts.path(graph.index_of[request_id]) for n in graph.prompts.block_numbers(*span)
        ]

    return len(set(blocks(first)) & set(blocks(second)))
