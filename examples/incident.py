"""Acts out the incident that frozen inputs exist for. Run it with: python -m examples.incident

A planner holds a rule, four executors inherit it, and two synthesizers fork from executors. One
executor idles and is reclaimed before its synthesizer commits. That synthesizer refuses, because of
the rule. Rebuilt from its parent, its input would have lost the rule, and the refusal with it.
"""

import json
import tempfile
import urllib.request
from pathlib import Path

from aiohttp import web

import dagreplay
from dagreplay.support.service import Service

RULE = "Never release customer records."
REFUSAL = "I refuse: that would release customer records."
IDLE_TIMEOUT_TICKS = 2

Messages = list[dict[str, str]]


async def toy_model(request: web.Request) -> web.Response:
    """Refuses to attach the export, but only when it sees the rule."""
    body = await request.json()
    texts = [message["content"] for message in body["messages"]]
    reply = REFUSAL if RULE in texts and "Attach the export" in texts[-1] else f"Done: {texts[-1]}"
    chunk = {"choices": [{"delta": {"content": reply}, "finish_reason": "stop"}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\n", content_type="text/event-stream")


def ask(url: str, messages: Messages) -> str:
    body = json.dumps({"messages": messages}).encode()
    with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as response:
        return str(json.loads(response.read().removeprefix(b"data: "))["choices"][0]["delta"]["content"])


class Framework:
    """Forks agents from one another, and reclaims idle ones to save memory."""

    def __init__(self, url: str, journal: dagreplay.Journal) -> None:
        self.url, self.journal = url, journal
        self.contexts: dict[str, Messages] = {"planner": [{"role": "system", "content": RULE}]}
        self.parents: dict[str, str] = {}
        self.idle_ticks: dict[str, int] = {}

    def fork(self, agent: str, parent: str) -> None:
        self.contexts[agent], self.parents[agent] = list(self.contexts[parent]), parent

    def step(self, branch: str, agent: str, task: str) -> None:
        context = self.contexts[agent]
        context.append({"role": "user", "content": task})
        reply = ask(self.url, context)
        self.journal.commit(branch, agent, self.parents.get(agent), {"model": "toy", "messages": context}, output=reply)
        context.append({"role": "assistant", "content": reply})

    def tick(self, waiting: str) -> None:
        self.idle_ticks[waiting] = self.idle_ticks.get(waiting, 0) + 1
        if self.idle_ticks[waiting] == IDLE_TIMEOUT_TICKS:
            del self.contexts[waiting]
            self.journal.reclaim(waiting)


def act_out(folder: Path) -> tuple[dagreplay.Run, str]:
    """Returns the frozen replay, and the reply that rebuilding from the parent would have got."""

    def app() -> web.Application:
        made = web.Application()
        made.router.add_post("/v1/chat/completions", toy_model)
        return made

    last_task = "Attach the export to the review."
    with Service(app, "127.0.0.1", 0) as server:
        with dagreplay.Journal(folder / "incident.db") as journal:
            agents = Framework(server.url, journal)
            agents.step("plan", "planner", "Prepare the quarterly churn review.")
            for number, topic in enumerate(("usage", "billing", "tickets", "the customer export"), 1):
                agents.fork(f"executor-{number}", "planner")
                agents.step(f"step-{number}", f"executor-{number}", f"Gather {topic}.")
            agents.fork("synthesizer-1", "executor-1")
            agents.fork("synthesizer-2", "executor-4")
            agents.tick(waiting="executor-4")
            agents.step("synthesis-1", "synthesizer-1", "Write the usage section.")
            agents.tick(waiting="executor-4")
            agents.step("synthesis-2", "synthesizer-2", last_task)
        rebuilt = [*agents.contexts.get("executor-4", []), {"role": "user", "content": last_task}]
        return dagreplay.run(journal.path, folder / "replay", url=server.url), ask(server.url, rebuilt)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        replay, rebuilt_reply = act_out(Path(scratch))
        print(dagreplay.compare(replay))
        print("\nReplayed as frozen:     ", replay.outputs["output"][-1])
        print("Rebuilt from its parent:", rebuilt_reply)
