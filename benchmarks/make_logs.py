"""Writes a folder of invented Claude Code transcripts or Codex rollouts, with rows of the real kinds and sizes."""

import argparse
import json
import random
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_FILLER = 'def f(x):\n    return "naïve → fine"  # a comment\n' * 2000
_CONTEXT_TOKENS = 160_000


class _Log:
    def __init__(self, chance: random.Random, start: datetime) -> None:
        self.chance, self.now = chance, start

    def name(self) -> str:
        return str(uuid.UUID(int=self.chance.getrandbits(128)))

    def text(self, mean_characters: int) -> str:
        return _FILLER[: int(self.chance.expovariate(1 / mean_characters))]

    def later(self, mean_s: float) -> str:
        self.now += timedelta(seconds=self.chance.expovariate(1 / mean_s))
        return self.now.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def prompts(self, turns: int) -> Iterator[tuple[int, bool]]:
        """Each turn's prompt tokens, and whether a compaction came before it."""
        tokens = 18_000
        for _ in range(turns):
            compacted = tokens > _CONTEXT_TOKENS
            tokens = 25_000 if compacted else tokens + int(self.chance.expovariate(1 / 1500))
            yield tokens, compacted


def _transcript(log: _Log, folder: Path, session: str, turns: int, agent: str | None = None) -> None:
    rows: list[Row] = []

    def add(kind: str, mean_s: float, **fields: object) -> None:
        common = {"isSidechain": bool(agent), "cwd": "/work", "sessionId": session, "version": "2.1.39"}
        link = {"parentUuid": rows[-1]["uuid"] if rows else None, **common, **({"agentId": agent} if agent else {})}
        rows.append({**link, "type": kind, **fields, "uuid": log.name(), "timestamp": log.later(mean_s)})

    for turn, (tokens, compacted) in enumerate(log.prompts(turns)):
        if compacted:
            add("system", 60, subtype="compact_boundary")
        if not turn or (not agent and log.chance.random() < 0.1):
            add("user", 0.1 if agent else 120, message={"role": "user", "content": log.text(300)})
        tool, spawns = log.name(), not agent and log.chance.random() < 0.02
        usage = {"input_tokens": 3, "cache_creation_input_tokens": 900, "cache_read_input_tokens": tokens - 903}
        reply = {"model": "m", "id": log.name(), "stop_reason": None, "usage": {**usage, "output_tokens": 9}}
        use = {
            "type": "tool_use",
            "id": tool,
            "name": "Task" if spawns else "Bash",
            "input": {"command": log.text(300)},
        }
        for block in ({"type": "text", "text": log.text(300)}, use):
            add("assistant", 3, message={**reply, "content": [block]})
        for _ in range(6):
            add("progress", 0.2, data={"type": "hook_progress", "command": log.text(50)}, parentToolUseID=tool)
        output = log.text(1500)
        outcome = {"agentId": log.name()[:7]} if spawns else {"stdout": output}
        if spawns:
            _transcript(log, folder, session, 12, outcome["agentId"])
        result = {"type": "tool_result", "tool_use_id": tool, "content": output}
        add("user", 1, message={"role": "user", "content": [result]}, toolUseResult=outcome)
    _write(folder / (f"{session}/subagents/agent-{agent}.jsonl" if agent else f"{session}.jsonl"), rows)


def _rollout(log: _Log, folder: Path, thread: str, turns: int) -> None:
    rows: list[Row] = []

    def add(kind: str, mean_s: float, **payload: object) -> None:
        rows.append({"timestamp": log.later(mean_s), "type": kind, "payload": payload})

    add("session_meta", 1, id=thread, cwd="/work", base_instructions={"text": _FILLER[:14_000]})
    total = 0
    for turn, (tokens, compacted) in enumerate(log.prompts(turns)):
        if compacted:
            add("compacted", 60, message=log.text(5000))
        if not turn or log.chance.random() < 0.1:
            add("response_item", 120, type="message", role="user", content=[{"text": log.text(300)}])
        add("turn_context", 0.01, cwd="/work", model="m", user_instructions=_FILLER[:1500])
        add("event_msg", 2, type="agent_reasoning", text=log.text(200))
        add("response_item", 0.01, type="reasoning", encrypted_content=log.text(1500))
        add("response_item", 2, type="function_call", name="shell", arguments=log.text(300), call_id=log.name())
        total += tokens
        last = {"input_tokens": tokens, "cached_input_tokens": tokens - 900, "output_tokens": 200}
        info = {"total_token_usage": {**last, "input_tokens": total}, "last_token_usage": last}
        for _ in range(2):
            add("event_msg", 0.01, type="token_count", info=info)
        add("response_item", 1, type="function_call_output", output=log.text(3000))
    _write(folder / f"rollout-{thread}.jsonl", rows)


def _write(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows)
    path.write_text("".join(lines), encoding="utf-8")


def make_logs(folder: Path, agent: str, plays: int, mean_turns: int) -> Path:
    chance = random.Random(1)
    for number in range(plays):
        log = _Log(chance, datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=number))
        write = _rollout if agent == "codex" else _transcript
        write(log, folder / f"project{number % 7}", log.name(), 1 + int(chance.expovariate(1 / mean_turns)))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["claude-code", "codex"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plays", type=int, default=700)
    parser.add_argument("--mean-turns", type=int, default=150)
    options = parser.parse_args()
    make_logs(options.folder, options.agent, options.plays, options.mean_turns)


if __name__ == "__main__":
    main()
