"""Which spans are model calls, and which traces make one play."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from dagreplay.traces.chains import model_name
from dagreplay.traces.formats.otel.messages import input_characters
from dagreplay.traces.formats.otel.spans import Span

_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow")
_NOT_GENERATING = ("execute_tool", "create_agent", "retrieval", "embeddings", "embedding", "rerank")


def operation(span: Span) -> str:
    return span.text("gen_ai.operation.name") or span.text("llm.request.type") or span.name.partition(" ")[0]


def is_agent(span: Span) -> bool:
    return operation(span) in _AGENT_OPERATIONS


def model_of(span: Span) -> str:
    return model_name(span.text("gen_ai.request.model") or span.text("gen_ai.response.model"))


def nearest_above(span: Span, matches: Callable[[Span], bool]) -> Span | None:
    above = span.parent
    while above and not matches(above):
        above = above.parent
    return above


def model_calls(spans: list[Span], left_out: Counter[str]) -> list[Span]:
    """Of one trace. Each layer of a framework may report the same call, and then the innermost span stands for it."""
    candidates = {
        span for span in spans if span.input_tokens is not None or span.output_tokens or input_characters(span)
    }
    children: dict[Span | None, list[Span]] = defaultdict(list)
    for span in spans:
        children[span.parent].append(span)
    for span in (top_down := list(children[None])):
        top_down += children[span]
    calls: set[Span] = set()
    nearest_below: dict[Span | None, list[Span]] = defaultdict(list)
    for span in reversed(top_down):
        below = nearest_below.pop(span, [])
        if span in candidates and operation(span) in _NOT_GENERATING:
            left_out["embedding or rerank call"] += span.input_tokens is not None
        elif span in candidates:
            # Some writers make a turn the child of the turn before, which has ended by then.
            inside = [inner for inner in below if inner.start_ns < span.end_ns or inner.end_ns <= span.end_ns]
            if not _only_repeats(span, inside):
                calls.add(span)
                below = [span]
            elif len(inside) == 1 and not is_agent(span):
                _fill_in(inside[0], span)
        nearest_below[span.parent] += below
    usable = [
        span for span in spans if span in calls and not span.failed and (span.input_tokens or input_characters(span))
    ]
    left_out["failed or empty call"] += len(calls) - len(usable)
    return usable


def _only_repeats(outer: Span, inside: list[Span]) -> bool:
    if not inside or is_agent(outer):
        return bool(inside)
    counts = [inner.input_tokens for inner in inside if inner.input_tokens is not None]
    if counts and outer.input_tokens is not None:
        return outer.input_tokens in (*counts, sum(counts))
    return bool(counts) or outer.input_tokens is not None or input_characters(outer) in map(input_characters, inside)


def _fill_in(inner: Span, outer: Span) -> None:
    if not input_characters(inner):
        inner.attributes = outer.attributes | inner.attributes
    if inner.input_tokens is None:
        inner.input_tokens, inner.cached_tokens = outer.input_tokens, outer.cached_tokens
    if inner.output_tokens is None:
        inner.output_tokens = outer.output_tokens


def conversations(traces: Mapping[str, list[Span]]) -> Iterator[list[str]]:
    """Each group of traces that conversation ids connect."""
    ids_in = {trace: {span.text("gen_ai.conversation.id") for span in spans} - {""} for trace, spans in traces.items()}
    traces_with: dict[str, list[str]] = defaultdict(list)
    for trace, names in ids_in.items():
        for name in names:
            traces_with[name].append(trace)
    for first in traces:
        group = []
        for trace in (reached := [first]):
            if trace in ids_in:
                group.append(trace)
                reached += [other for name in ids_in.pop(trace) for other in traces_with.pop(name, ())]
        if group:
            yield group
