"""TraceLab: a row for each call of a Claude Code or Codex session, with its token counts and its events' times."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct, field

from dagreplay.support.field_types import Name, Tokens
from dagreplay.traces.chains import ChainedPlays, Session, Turn, mark_compactions, opaque_name, unix_ns
from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import Pause, Reading
from dagreplay.traces.schema import OpenSchema, RowDecoder
from graphcore.graph import Graph
from graphcore.wording import counted

_INPUTS: dict[str, Pause] = {"user_message": "think", "tool_result": "tool"}
_OUTPUTS = ("reasoning", "text", "tool_call")


class Event(OpenSchema):
    event_type: str = ""
    timestamp: datetime | None = None


class RoundRow(OpenSchema):
    session_id: Name
    round_index: int
    input_tokens_total: Tokens | None = None
    output_tokens: Tokens | None = None
    prefix_tokens: Tokens | None = None
    round_id: str | None = None
    provider: str | None = None
    model: str | None = None
    timing_events: list[Event] = field(default_factory=list)


class _Timing(Struct, gc=False):
    start_ns: int | None
    end_ns: int | None
    pause: Pause | None


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    decode = RowDecoder(RoundRow, reading.note)

    def parse(text: str) -> tuple[RoundRow, _Timing]:
        row = decode(text)
        return row, _timing(row.timing_events)

    rounds: dict[str, dict[tuple[int, str], Turn]] = defaultdict(dict)
    names: dict[str, str] = {}
    without_usage = untimed = 0
    for file, line, (row, timing) in reading.each_row(files, parse, "session_id"):
        if not row.input_tokens_total:
            without_usage += 1
            continue
        untimed += timing.start_ns is None or timing.end_ns is None
        lengths = row.input_tokens_total, row.output_tokens or 0, row.prefix_tokens or 0
        turn = Turn(file, line, row.model or "", timing.start_ns or 0, timing.end_ns or 0, *lengths, timing.pause)
        rounds[row.session_id].setdefault((row.round_index, row.round_id or ""), turn)
        names[row.session_id] = row.provider if row.provider in ("claude", "codex") else "session"
    spoiled = reading.invalid.spoiled([name] for name in rounds)
    kept = [name for number, name in enumerate(rounds) if number not in spoiled]
    earliest_ns = min((at for name in kept for t in rounds[name].values() if (at := t.start_ns or t.end_ns)), default=0)
    sessions = {name: _in_order(rounds.pop(name), earliest_ns) for name in kept}
    plays = ChainedPlays(reading)
    for name in sorted(sessions, key=lambda name: (sessions[name][0].start_ns, name))[: reading.plays_wanted]:
        plays.add(f"{names[name]}-{opaque_name(name)}", [sessions.pop(name)])
    if without_usage:
        reading.estimate(f"Left out, for lack of a prompt length: {counted(without_usage, 'row')}.")
    if untimed:
        reading.estimate(
            f"The start or the end is not logged for {counted(untimed, 'request')}, so each follows the one before "
            "without a pause."
        )
    return plays.graph(files, "TraceLab")


def _timing(events: list[Event]) -> _Timing:
    timed = [(unix_ns(event.timestamp), event.event_type) for event in events if event.timestamp]
    outputs_ns = [at_ns for at_ns, kind in timed if kind in _OUTPUTS] or [
        at_ns for at_ns, kind in timed if kind == "usage_report"
    ]
    first_output_ns = min(outputs_ns, default=None)
    inputs = [(at, _INPUTS[kind]) for at, kind in timed if kind in _INPUTS and at <= (first_output_ns or at)]
    if not inputs:
        return _Timing(None, max(outputs_ns, default=None), None)
    pause: Pause = "think" if any(pause == "think" for _, pause in inputs) else "tool"
    return _Timing(max(inputs)[0], max(outputs_ns, default=None), pause)


def _in_order(rounds: dict[tuple[int, str], Turn], earliest_ns: int) -> Session:
    """A time of 0 is one that was not logged."""
    session = [rounds[key] for key in sorted(rounds, key=lambda key: (key[0], rounds[key].start_ns))]
    ready_ns = next((at_ns for turn in session if (at_ns := turn.start_ns or turn.end_ns)), earliest_ns)
    for turn in session:
        turn.start_ns = max(turn.start_ns, ready_ns)
        ready_ns = turn.end_ns = max(turn.end_ns, turn.start_ns)
    mark_compactions(session)
    return session
