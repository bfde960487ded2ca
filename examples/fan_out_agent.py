"""An agent that plans, sends three helpers off side by side, and merges their answers. It sets no header.

python -m examples.fan_out_agent http://localhost:8100/v1 MODEL
"""

import json
import os
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

TOOL_S = 0.1
TURNS_BY_TOPIC = {"parser": 1, "cache": 2, "scheduler": 3}
Message = dict[str, str]


def run_agent(base_url: str, model: str) -> str:
    def ask(history: list[Message], question: str, max_tokens: int) -> list[Message]:
        messages = [*history, {"role": "user", "content": question}]
        body = json.dumps({"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0})
        key = os.environ.get("DAGREPLAY_API_KEY", "none")
        headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{base_url}/chat/completions", body.encode(), headers)
        ) as got:
            return [*messages, {"role": "assistant", "content": json.load(got)["choices"][0]["message"]["content"]}]

    def helper(topic: str) -> str:
        history = ask(plan, f"Review the {topic}.", 12)
        for turn in range(1, TURNS_BY_TOPIC[topic]):
            time.sleep(TOOL_S)
            history = ask(history, f"Test {turn} of the {topic} passed. Go on.", 12 + turn)
        return history[-1]["content"]

    plan = ask([], "Plan a review of a small program.", 20)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(helper, TURNS_BY_TOPIC))
    return ask(plan, "Merge these findings:\n" + "\n".join(answers), 24)[-1]["content"]


if __name__ == "__main__":
    print(run_agent(*sys.argv[1:]))
