"""A small tool-using agent on the official openai client. To record it, only its base URL changes.

python -m examples.tool_agent http://localhost:8100/v1 MODEL
"""

import copy
import json
import os
import sys
from typing import Any

from openai import OpenAI

STOCK = {"apples": 12, "pears": 0}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "enum": list(STOCK)}}, "required": ["item"]}
TOOL_CHOICE: Any = {"type": "json_schema", "json_schema": {"name": "count_stock", "schema": PARAMETERS}}


def run_agent(base_url: str, model: str) -> list[list[Any]]:
    """Returns the messages of each call that it made."""
    client = OpenAI(base_url=base_url, api_key=os.environ.get("DAGREPLAY_API_KEY", "none"))
    messages: list[Any] = [{"role": "system", "content": "You answer questions about a shop's stock."}]
    sent = []
    for number, question in enumerate(("How many apples are left?", "And pears?")):
        # Constrained output picks the tool's arguments, which works even on a model too small for tool calling.
        messages.append({"role": "user", "content": question})
        sent.append(copy.deepcopy(messages))
        choice = client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=32, response_format=TOOL_CHOICE
        )
        arguments = choice.choices[0].message.content or "{}"
        call = {"id": f"call-{number}", "type": "function", "function": {"name": "count_stock", "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append(
            {"role": "tool", "tool_call_id": call["id"], "content": f"{STOCK[json.loads(arguments)['item']]} in stock"}
        )
        sent.append(copy.deepcopy(messages))
        stream = client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=16, stream=True
        )
        answer = "".join(part.delta.content or "" for chunk in stream for part in chunk.choices)
        messages.append({"role": "assistant", "content": answer})
        print(question, answer)
    return sent


if __name__ == "__main__":
    run_agent(*sys.argv[1:])
