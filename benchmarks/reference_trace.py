"""The plays on which aisimulate and vLLM's scheduler were run, for the results that the tests hold the simulator to.

Those results are for these very requests, so no random draw here may change. For any other use, there is
`dagreplay generate`. A play has 20 requests: 12 root turns, a joined child and a background child. Histories grow turn
by turn, and every play opens with one of two system prompts.
"""

import json
import random
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

_BLOCK_TOKENS = 64
_SESSIONS = {"root": 12, "child": 4, "background": 4}
_FIRST_EDGES = {0: [], 12: [(2, "dispatch", 50, "spawn")], 16: [(9, "completion", 200, "spawn")]}
_EDGE_KEYS = ("request_id", "trigger", "delay_ms", "relation")


def write_reference_trace(
    path: Path, plays: int, gap_ms: float, prompt_tokens: int, output_tokens: int, seed: int
) -> None:
    rng, fresh, blocks = random.Random(seed), count(1_000_000), max(2, prompt_tokens // _BLOCK_TOKENS)

    def rows(play: str, arrival_ms: float) -> Iterator[dict[str, Any]]:
        shared = rng.randrange(2) * 100_000
        system, indexes = list(range(shared, shared + blocks // 2)), count()
        for session, turns in _SESSIONS.items():
            history = [*system, *islice(fresh, blocks - len(system))]
            for index in islice(indexes, turns):
                edges = _FIRST_EDGES.get(index, [(index - 1, "completion", rng.randint(20, 500), "sequence")])
                edges = edges + [(15, "completion", 10, "join")] * (index == 5)
                history += islice(fresh, rng.randint(0, max(1, blocks // 8)))
                tokens = len(history) * _BLOCK_TOKENS + rng.randint(1, _BLOCK_TOKENS - 1)
                floor_ms = arrival_ms + (rng.randint(0, 400) * index if rng.random() < 0.3 else 0)
                yield {
                    "request_id": f"{play}:{index:04d}",
                    "play_id": play,
                    "session_id": f"{play}:{session}",
                    "model": "m",
                    "input_length": tokens,
                    "output_length": rng.randint(2, 2 * output_tokens),
                    "hash_ids": [*history, next(fresh)],
                    "not_before_ms": floor_ms,
                    "dependencies": [
                        dict(zip(_EDGE_KEYS, (f"{play}:{parent:04d}", *rest), strict=True)) for parent, *rest in edges
                    ],
                }

    header = {
        "schema": "dynamo.agentic_mooncake",
        "version": 2,
        "block_size": _BLOCK_TOKENS,
        "hash_id_scope": "local",
        "source": {"format": "synthetic", "digest": f"agents-{seed}"},
    }
    with path.open("w") as file:
        print(json.dumps(header), file=file)
        for number in range(plays):
            for row in rows(f"p{number:06d}", number * gap_ms):
                print(json.dumps(row, separators=(",", ":")), file=file)
