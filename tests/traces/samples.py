"""One small, clean file of each JSON format, as its lines."""

from tests.support.traces import DATA, FIXTURE, read_lines


def call(t, ids, tokens=None, output=100, took=1, model="m", **extra):
    return {
        "t": t,
        "type": "n",
        "model": model,
        "in": tokens or 4 * len(ids) + 1,
        "out": output,
        "hash_ids": ids,
        "api_time": took,
        **extra,
    }


def subagent(t, *requests, status="completed", duration_ms=None, agent_id="x"):
    fields = {"agent_id": agent_id, "subagent_type": "Explore", "status": status, "duration_ms": duration_ms}
    return {"t": t, "type": "subagent", **fields, "requests": list(requests)}


def weka_play(*requests, name="w"):
    return {"id": name, "block_size": 4, "hash_id_scope": "local", "requests": list(requests)}


def dynamo_event(request_id, start_ms, took_ms, session=None, parent=None, ids=(1,)):
    replay = {"trace_block_size": 4, "input_length": 4 * len(ids), "input_sequence_hashes": list(ids)}
    request = {
        "request_id": request_id,
        "request_received_ms": start_ms,
        "total_time_ms": took_ms,
        "output_tokens": 1,
        "replay": replay,
    }
    context = {"agent_context": {"session_id": session, "parent_session_id": parent}} if session else {}
    times = {"event_type": "request_end", "event_time_unix_ms": start_ms + took_ms}
    return {"schema": "dynamo.request.trace.v1", **times, **context, "request": request}


SAMPLES = {
    "v2": read_lines(FIXTURE),
    "v1": [
        {"request_id": "a", "timestamp": 100, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]},
        {
            "request_id": "b",
            "timestamp": 9000,
            "wait_for": ["a"],
            "delay": 5,
            "tool_wait_ms": 20,
            "input_length": 9,
            "output_length": 3,
            "hash_ids": [1],
        },
        {"request_id": "c", "wait_for": ["a", "b"], "input_length": 9, "output_length": 0, "hash_ids": [2**63 + 1]},
        {"request_id": "lone", "timestamp": 50, "input_length": 9, "output_length": 3, "hash_ids": [2**63 + 2]},
    ],
    "mooncake": [
        {"session_id": "s", "timestamp": 1000, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]},
        {"timestamp": 900, "input_length": 10, "output_length": 3, "hash_ids": [7]},
        {
            "session_id": "s",
            "timestamp": 1200,
            "delay": 40,
            "input_length": 700,
            "output_length": 3,
            "hash_ids": [1, 3],
        },
    ],
    "weka": [
        weka_play(
            call(0, [1, 2]),
            subagent(2, call(0, [7], took=2), duration_ms=3000),
            call(6, [1, 2, 3], took=3),
            call(7, [1, 9]),
            call(10, [1, 2, 4], took=None),
        )
    ],
    "dynamo": [
        dynamo_event("p1", 1000, 100, "p"),
        {"timestamp": 7, "event": dynamo_event("c1", 1150, 200, "c", "p", ids=[1, 2**64 - 1])},
        dynamo_event("p2", 1400, 100, "p"),
    ],
    "applied compute": [
        {
            "num_turns": 1,
            "input_prompt_length": 100,
            "assistant_response_length": [20],
            "tool_call_output_length": [30],
            "tool_call_latency": [0.5],
            "final_assistant_response_length": 7,
        }
    ],
    "branch log": read_lines(DATA / "commits.jsonl") + read_lines(DATA / "lifecycle.jsonl"),
}
