"""Finds the requests that are too long for a server."""

from collections.abc import Callable

import attrs

from graphcore.graph import Graph, Request, total_tokens
from graphcore.wording import counted, option


@attrs.frozen
class Oversize:
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def find_oversize(graph: Graph, limit_tokens: int, need: Callable[[Request], int] = total_tokens) -> Oversize | None:
    over = [request for request in graph.requests if need(request) > limit_tokens]
    if not over:
        return None
    largest = max(over, key=need)
    max_context = min(limit_tokens, min(map(total_tokens, over)) - 1)
    token_scale = f"{0.95 * limit_tokens / need(largest):.2g}"
    return Oversize(
        f"The server's {limit_tokens:,} tokens are too few for {counted(len(over), 'request')}; "
        f"{largest.id!r} needs {need(largest):,}.",
        f"Leave out what is too long with {option('max_context', max_context)}, "
        f"or shrink the trace with {option('token_scale', token_scale)}.",
    )
