"""Lowers each play of an export: by the recorder's inference if it has messages, and otherwise by its span tree."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import attrs

from dagreplay.traces.chains import ChainedPlays
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.otel.calls import conversations, model_calls, model_of, operation
from dagreplay.traces.formats.otel.messages import reply, request_body
from dagreplay.traces.formats.otel.span_tree import sessions_from_tree
from dagreplay.traces.formats.otel.spans import Span, read_spans
from dagreplay.traces.formats.recordings.observed import ObservedCall, graph_of_calls
from dagreplay.traces.one_clock import on_one_clock
from dagreplay.traces.reading import Pause, Reading
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.wording import counted


@attrs.frozen
class _Play:
    calls: list[Span]
    """In order of start."""
    tool_ends_ns: list[int]

    @property
    def name(self) -> str:
        """A trace id. A conversation's own id may be a person's name."""
        return self.calls[0].trace

    def pauses(self) -> dict[Span, Pause]:
        """A conversation's next trace is a person's next message."""
        pauses: dict[Span, Pause] = {}
        traces = {self.name}
        for earlier, call in pairwise(self.calls):
            if call.trace not in traces:
                pauses[call] = "think"
            elif bisect_right(self.tool_ends_ns, earlier.start_ns) < bisect_right(self.tool_ends_ns, call.start_ns):
                pauses[call] = "tool"
            traces.add(call.trace)
        return pauses


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    plays = _plays(files, reading)
    with_messages: list[_Play] = []
    without: list[_Play] = []
    for play in plays:
        (with_messages if all(map(request_body, play.calls)) else without).append(play)
    parts = []
    if with_messages:
        reading.estimate(
            f"The edges and prefix sharing of {counted(len(with_messages), 'play')} are inferred from the messages."
        )
        calls = (call for play in with_messages for call in _observed(play, reading))
        parts.append((with_messages[0].calls[0].start_ns, graph_of_calls(files, calls, reading)))
    if without:
        parts.append((without[0].calls[0].start_ns, _graph_from_trees(files, without, reading)))
    return parts[0][1] if len(parts) == 1 else on_one_clock([(files[0].name, *part) for part in parts])


def _plays(files: Sequence[TraceFile], reading: Reading) -> list[_Play]:
    traces = read_spans(files, reading)
    groups = list(conversations(traces))
    spoiled, left_out = reading.invalid.spoiled(groups), Counter[str]()
    plays = []
    for group in (group for number, group in enumerate(groups) if number not in spoiled):
        if calls := [call for trace in group for call in model_calls(traces[trace], left_out)]:
            tools = [span.end_ns for trace in group for span in traces[trace] if operation(span) == "execute_tool"]
            plays.append(_Play(sorted(calls, key=lambda call: (call.start_ns, call.trace, call.id)), sorted(tools)))
    if left_out.total():
        reading.estimate(f"Left out: {' and '.join(counted(n, kind) for kind, n in left_out.items() if n)}.")
    if not plays:
        raise InputError(
            f"{files[0].name}: this OpenTelemetry export has {counted(sum(map(len, traces.values())), 'span')}, but no "
            "model call that succeeded. A call needs gen_ai.usage.input_tokens or gen_ai.input.messages."
        )
    return sorted(plays, key=lambda play: (play.calls[0].start_ns, play.name))[: reading.plays_wanted]


def _observed(play: _Play, reading: Reading) -> Iterator[ObservedCall]:
    """Parses the messages a second time, since keeping every call's whole history would take far more memory."""
    pauses = play.pauses()
    for call in play.calls:
        call_id, body = f"{call.trace}:{call.id}", request_body(call)
        assert body is not None
        if pause := "tool" if body["messages"][-1]["role"] == "tool" else pauses.get(call):
            reading.pauses[call_id] = pause
        yield ObservedCall(
            id=call_id,
            start_ns=call.start_ns,
            end_ns=call.end_ns,
            body={"model": model_of(call), **body},
            reply=reply(call),
            prompt_tokens=call.input_tokens,
            completion_tokens=call.output_tokens,
            play=play.name,
            file=call.file,
            line=call.line,
        )
        call.attributes.clear()


def _graph_from_trees(files: Sequence[TraceFile], plays: list[_Play], reading: Reading) -> Graph:
    reading.estimate(
        f"Not every call has whole messages in {counted(len(plays), 'play')}, so the sessions there follow the agent "
        "spans, and the edges follow the times."
    )
    if guessed := sum(not call.input_tokens or call.output_tokens is None for play in plays for call in play.calls):
        reading.estimate(f"A length is missing for {counted(guessed, 'call')} there, and is estimated from any text.")
    chained = ChainedPlays(reading)
    for play in plays:
        chained.add(play.name, sessions_from_tree(play.calls, play.pauses()))
    return chained.graph(files, "OpenTelemetry")
