"""One small, clean file of each JSON format, as its lines."""

import json
from datetime import UTC, datetime, timedelta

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


def stamp(at_s):
    return (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=at_s)).isoformat().replace("+00:00", "Z")


class Transcript(list):
    """The rows of a Claude Code file, each linked to the one before."""

    def __init__(self, session="s", agent=None, after=None):
        self.common = {"sessionId": session, "isSidechain": bool(agent), "cwd": "/home/ottoline/secret-project"}
        self.common |= {"agentId": agent} if agent else {}
        self.name, self.last = agent or session, after

    def row(self, kind, at_s, **fields):
        uuid = f"{self.name}-row{len(self)}"
        self.append(
            {"parentUuid": self.last, **self.common, "type": kind, "uuid": uuid, "timestamp": stamp(at_s), **fields}
        )
        self.last = uuid
        return self

    def prompt(self, at_s, text="secret question", **fields):
        return self.row("user", at_s, message={"role": "user", "content": text}, **fields)

    def result(self, at_s, tool="t", **outcome):
        content = [{"type": "tool_result", "tool_use_id": tool, "content": "secret result"}]
        return self.row("user", at_s, message={"role": "user", "content": content}, toolUseResult=outcome or "Error")

    def reply(self, at_s, name, tokens, output=50, cached=0, text="secret", tool=None, stop="end_turn", model="m"):
        usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached, "output_tokens": output}
        block = {"type": "text", "text": text}
        if tool:
            block = {"type": "tool_use", "id": tool[0], "name": tool[1], "input": {"prompt": "secret task"}}
        message = {"id": name, "model": model, "content": [block], "stop_reason": stop, "usage": usage}
        return self.row("assistant", at_s, message=message)


class Rollout(list):
    """The rows of a Codex file."""

    def __init__(self, thread="t", at_s=0, **meta):
        self.totals = {"input_tokens": 0, "cached_input_tokens": 0, "output_tokens": 0}
        self.row(at_s, "session_meta", id=thread, cwd="/home/ottoline/secret-project", **meta)
        self.row(at_s, "turn_context", model="m")

    def row(self, at_s, kind, **payload):
        self.append({"timestamp": stamp(at_s), "type": kind, "payload": payload})
        return self

    def prompt(self, at_s):
        return self.row(at_s, "response_item", type="message", role="user", content=[{"text": "secret question"}])

    def item(self, at_s, kind="function_call", name="shell"):
        return self.row(at_s, "response_item", type=kind, name=name, call_id=f"call{len(self)}")

    def result(self, at_s):
        return self.item(at_s, "function_call_output")

    def counts(self, at_s, tokens, cached=0):
        last = {"input_tokens": tokens, "cached_input_tokens": cached, "output_tokens": 50}
        self.totals = {name: self.totals[name] + count for name, count in last.items()}
        info = {"total_token_usage": self.totals, "last_token_usage": last}
        return self.row(at_s, "event_msg", type="token_count", info=info)

    def reply(self, at_s, tokens, cached=0, name="shell"):
        return self.item(at_s, name=name).counts(at_s, tokens, cached)


def tracelab_round(index, tokens, *events, session="s", cached=0):
    timing = [{"event_type": kind, "timestamp": stamp(at_s)} for kind, at_s in events]
    lengths = {"input_tokens_total": tokens, "prefix_tokens": cached, "output_tokens": 9}
    return {"session_id": session, "round_index": index, "model": "m", **lengths, "timing_events": timing}


def bailian_row(chat, parent, at_s, ids):
    lengths = {"input_length": 16 * len(ids) - 3, "output_length": 5, "hash_ids": ids}
    return {"chat_id": chat, "parent_chat_id": parent, "timestamp": at_s, "type": "text", "turn": 1, **lengths}


def span(name, start_s, end_s, parent=None, tokens=None, trace="t", **attributes):
    """In the flat wrapper. An attribute's name has __ for each dot, and no gen_ai."""
    usage = {"usage__input_tokens": tokens, "usage__output_tokens": 9} if tokens else {}
    named = {f"gen_ai.{key.replace('__', '.')}": value for key, value in (usage | attributes).items()}
    ids = {"trace_id": trace, "span_id": name, "parent_span_id": parent}
    return {**ids, "name": "x", "start_time": stamp(start_s), "end_time": stamp(end_s), "attributes": named}


def unix_us(text):
    return round(datetime.fromisoformat(text).timestamp() * 1e6)


def otlp_span(flat):
    def typed(value):
        return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}

    return {
        "traceId": flat["trace_id"],
        "spanId": flat["span_id"],
        "parentSpanId": flat["parent_span_id"] or "",
        "startTimeUnixNano": str(1000 * unix_us(flat["start_time"])),
        "endTimeUnixNano": str(1000 * unix_us(flat["end_time"])),
        "attributes": [{"key": key, "value": typed(value)} for key, value in flat["attributes"].items()],
        "name": flat["name"],
        "status": flat.get("status", {}),
    }


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(map(otlp_span, spans))}]}]}


QUESTION = {"role": "user", "parts": [{"type": "text", "content": "secret question " * 20}]}
LOOK_UP = {"role": "assistant", "parts": [{"type": "tool_call", "id": "call-1", "name": "f", "arguments": {"a": "b"}}]}
FINDING = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call-1", "response": "secret result"}]}

SAMPLES = {
    "opentelemetry": [
        otlp(
            span("a", 0, 1, None, 100, input__messages=json.dumps([QUESTION]), output__messages=json.dumps([LOOK_UP])),
            span("b", 3, 4, None, 130, input__messages=json.dumps([QUESTION, LOOK_UP, FINDING])),
        ),
        otlp(
            span("agent", 1, 9, trace="u", operation__name="invoke_agent"),
            span("c", 1, 2, "agent", 200, "u"),
            span("d", 5, 6, "agent", 300, "u"),
        ),
    ],
    "claude code": [
        {"type": "file-history-snapshot", "messageId": "x", "snapshot": {}},
        *Transcript().prompt(0).reply(2, "a", 700, tool=("t", "Task")).result(9, agentId="c").reply(10, "b", 900),
        *Transcript(agent="c").prompt(2).reply(8, "c1", 300),
    ],
    "codex": Rollout().prompt(1).reply(3, 700).result(4).reply(6, 900, cached=640),
    "tracelab": [
        tracelab_round(0, 700, ("user_message", 0), ("text", 1), ("tool_call", 2)),
        tracelab_round(1, 900, ("tool_result", 3), ("tool_result", 5), ("text", 7)),
        tracelab_round(0, 100, ("user_message", 4), ("text", 6), session="other"),
    ],
    "bailian": [
        bailian_row(0, -1, 0.5, [1, 2]),
        bailian_row(1, -1, 1, [1, 5]),
        bailian_row(2, 0, 9.25, [1, 3, 4]),
    ],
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
