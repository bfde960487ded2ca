"""Invented agents, whose calls go straight to the inference with the times that a test gives them."""

import json
from itertools import count
from pathlib import Path

from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.observed import ObservedCall, graph_of_calls
from dagreplay.traces.reading import Reading

FILE = TraceFile("scene", Path("scene"))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def as_messages(entry):
    if entry["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": entry["tool_call_id"], "content": entry["content"]}
        return [{"role": "user", "content": [result]}]
    uses = [
        {
            "type": "tool_use",
            "id": c["id"],
            "name": c["function"]["name"],
            "input": json.loads(c["function"]["arguments"]),
        }
        for c in entry.get("tool_calls", [])
    ]
    return [{"role": entry["role"], "content": [{"type": "text", "text": entry["content"]}, *uses]}]


def as_responses(entry):
    if entry["role"] == "tool":
        return [{"type": "function_call_output", "call_id": entry["tool_call_id"], "output": entry["content"]}]
    calls = [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in entry.get("tool_calls", [])]
    return [{"role": entry["role"], "content": entry["content"]}] * bool(entry["content"]) + calls


def entries(endpoint, history):
    convert = {"chat": lambda entry: [entry], "messages": as_messages, "responses": as_responses}[endpoint]
    return [converted for entry in history for converted in convert(entry)]


def body(endpoint, system, tools, history):
    common = {"model": "m", "tools": [{"name": name} for name in tools]}
    if endpoint == "chat":
        return {**common, "messages": [{"role": "system", "content": system}, *history]}
    if endpoint == "messages":
        return {**common, "system": system, "messages": entries(endpoint, history)}
    return {**common, "instructions": system, "input": entries(endpoint, history)}


class Scene:
    def __init__(self, endpoint="chat", *, counted_ids=False):
        self.endpoint, self.calls, self.counted_ids, self.serials = endpoint, [], counted_ids, count(1000)

    def agent(self, system="You lead the review.", tools=("work", "delegate"), history=(), **labels):
        return Agent(self, system, tools, list(history), labels)

    def helper(self, **options):
        return self.agent("You do one task.", ("work",), **options)

    def graph(self):
        return graph_of_calls([FILE], self.calls, Reading())

    def edges(self):
        """For each call, what it waits for, as "relation name"."""
        return {r.id: sorted(f"{e.relation} {e.parent}" for e in r.edges) for r in self.graph().requests}

    def plays(self):
        """Each as the calls of each of its sessions."""
        plays = []
        for play in self.graph().plays:
            sessions = {}
            for request in play.requests:
                sessions.setdefault(request.session_id, []).append(request.id)
            plays.append(sorted(" ".join(ids) for ids in sessions.values()))
        return sorted(plays)


class Agent:
    def __init__(self, scene, system, tools, history, labels):
        self.scene, self.system, self.tools, self.history, self.labels = scene, system, tools, history, labels
        self.open_ids = []

    def fork(self, **labels):
        return self.scene.agent(self.system, self.tools, self.history, **labels)

    def turn(self, name, at_s, *told, results=(), say="", tasks=(), took_s=1.0, **details):
        """Sends `results` for its open tool calls and then `told`. The reply has a tool call for each of `tasks`."""
        scene = self.scene
        answered = zip(self.open_ids, results, strict=False)
        self.history += [{"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in answered]
        self.history += [user(entry) if isinstance(entry, str) else entry for entry in told]
        self.open_ids = [
            f"call_{n}" if scene.counted_ids else f"call_7f3a9c{next(scene.serials)}" for n in range(len(tasks))
        ]
        calls = [
            {"id": call_id, "function": {"name": "work", "arguments": json.dumps({"input": task})}}
            for call_id, task in zip(self.open_ids, tasks, strict=True)
        ]
        reply = assistant(say) | ({"tool_calls": calls} if calls else {})
        scene.calls.append(
            ObservedCall(
                id=name,
                start_ns=round(at_s * 1e9),
                end_ns=round((at_s + took_s) * 1e9),
                body=body(scene.endpoint, self.system, self.tools, self.history),
                reply=entries(scene.endpoint, [reply]),
                endpoint=scene.endpoint,
                file=FILE,
                line=1,
                **self.labels,
                **details,
            )
        )
        self.history = [*self.history, reply]
        return self
