"""`explain`: why a run, a play or a request took as long as it did."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import attrs
import polars as pl

from dagreplay.analysis.critical_path import PARTS, critical_steps, part_labels, play_parts
from dagreplay.analysis.window import measured_records
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.runs.summary import PROMPT_PART_LABELS
from dagreplay.support.display import Displayable, Table, format_ns, format_share
from graphcore.deadline import Anchors, deadline
from graphcore.errors import InputError
from graphcore.wording import counted

_NOT_SEEN_NS = -(2**63)
_WORST_PLAYS = 5
_STEPS_SHOWN = 20
_CONSTRAINTS_SHOWN = 30
_IDS_SEARCHED = 2000


@attrs.frozen(repr=False)
class Explanation(Displayable):
    """`facts` is what `--json` prints. For a run or a play, `parts_ns` in it add up to `duration_ns`."""

    facts: dict[str, Any]
    _tables: list[Table]

    def to_dict(self) -> dict[str, Any]:
        return self.facts

    def tables(self) -> list[Table]:
        return self._tables


def explain(run: RunLike, subject: str | None = None) -> Explanation:
    """Say where the time went in a run, or in one play or request of it, named by its id."""
    run = load_run(run)
    records = run.records
    if subject is None:
        spent = time_spent(run)
        return Explanation(spent.facts, [spent.parts, spent.slowest_plays])
    of_play, of_request = records.filter(play_id=subject), records.filter(request_id=subject)
    if of_play.is_empty() and of_request.is_empty():
        ids = [*records["play_id"].unique(maintain_order=True)[:_IDS_SEARCHED], *records["request_id"][:_IDS_SEARCHED]]
        example = get_close_matches(subject, ids, n=1, cutoff=0)
        raise InputError(
            f"{run.folder} has no play or request {subject!r}." + "".join(f" Did you mean {e!r}?" for e in example)
        )
    found = [
        *([] if of_play.is_empty() else [_explain_play(run, subject, of_play)]),
        *([] if of_request.is_empty() else [_explain_request(run, of_request.row(0, named=True))]),
    ]
    facts = {key: value for explanation in found for key, value in explanation.facts.items()}
    return Explanation(facts, [table for explanation in found for table in explanation.tables()])


def _parts_of(run: Run, row: Mapping[str, Any]) -> dict[str, int]:
    return {part: row[f"{part}_ns"] or 0 for part in part_labels(run)}


def _parts_table(run: Run, title: str, parts_ns: dict[str, int], duration_ns: int) -> Table:
    rows = [
        (label, format_ns(parts_ns[part]), format_share(parts_ns[part] / duration_ns if duration_ns else None))
        for part, label in part_labels(run).items()
        if parts_ns[part] or part not in ("unsplit", "connect")
    ]
    notes = [run.manifest.verdict] if run.manifest.outcome != "ok" else []
    return Table(
        title=title, header=("part", "time", "share"), rows=[*rows, ("total", format_ns(duration_ns), "")], notes=notes
    )


@attrs.frozen
class TimeSpent:
    """Where the time of a whole run went."""

    facts: dict[str, Any]
    parts: Table
    slowest_plays: Table


def time_spent(run: Run) -> TimeSpent:
    steps, is_steady = critical_steps(run.records), run.manifest.replay.steady
    plays = play_parts(steps.join(measured_records(run), on="request_id", how="semi") if is_steady else steps)
    if is_steady:  # The window cuts into paths, so a play's time is that of its measured steps.
        plays = plays.with_columns(duration_ns=pl.sum_horizontal(f"{part}_ns" for part in PARTS))
        plays = plays.sort("duration_ns", "play_id", descending=[True, False])
    # Summed in Python: a million plays of hours each overflow 64 bits of nanoseconds.
    parts_ns = {part: sum(plays[f"{part}_ns"].to_list()) for part in part_labels(run)}
    duration_ns = sum(plays["duration_ns"].to_list())
    worst = [
        {"play_id": row["play_id"], "duration_ns": row["duration_ns"], "parts_ns": _parts_of(run, row)}
        for row in plays.head(_WORST_PLAYS).iter_rows(named=True)
    ]
    rows = []
    for play in worst:
        part = max(play["parts_ns"], key=play["parts_ns"].get)
        share = format_share(play["parts_ns"][part] / (play["duration_ns"] or 1))
        rows.append((play["play_id"], format_ns(play["duration_ns"]), f"{part_labels(run)[part]} ({share})"))
    title = (
        f"Where the time went, on the critical paths of {counted(len(plays), 'play')}" + " in the window" * is_steady
    )
    return TimeSpent(
        {"plays": len(plays), "duration_ns": duration_ns, "parts_ns": parts_ns, "worst_plays": worst},
        _parts_table(run, title, parts_ns, duration_ns),
        Table(title="The slowest plays", header=("play", "time", "mostly"), rows=rows),
    )


def _explain_play(run: Run, play_id: str, records: pl.DataFrame) -> Explanation:
    steps = critical_steps(records)
    not_ok = records.filter(pl.col("status") != "ok")
    notes = [
        f"Not ok: {counted(len(not_ok), 'request')}, first {r[0]}: {r[1]}"
        for r in not_ok.select("request_id", "error").head(1).rows()
    ]
    if steps.is_empty():
        title = f"Play {play_id} has no critical path: it never started, or its records were lost"
        return Explanation({"play_id": play_id, "critical_path": []}, [Table(title=title, notes=notes)])
    totals = play_parts(steps).row(0, named=True)
    path = [
        {"request_id": row["request_id"], "gate": row["gate"], "parts_ns": _parts_of(run, row)}
        for row in steps.iter_rows(named=True)
    ]
    longest = sorted(range(len(path)), key=lambda at: -sum(path[at]["parts_ns"].values()))[:_STEPS_SHOWN]
    used = [part for part in part_labels(run) if totals[f"{part}_ns"]]
    rows = [
        (path[at]["request_id"], path[at]["gate"], *(format_ns(path[at]["parts_ns"][part] or None) for part in used))
        for at in sorted(longest)
    ]
    shown = f": the {_STEPS_SHOWN} longest of {len(path):,} steps" if len(path) > _STEPS_SHOWN else ""
    parts_ns = _parts_of(run, totals)
    tables = [
        _parts_table(run, f"Play {play_id}", parts_ns, totals["duration_ns"]),
        Table(
            title=f"Critical path{shown}",
            header=("request", "gate", *(part_labels(run)[part] for part in used)),
            rows=rows,
            notes=notes,
        ),
    ]
    facts = {"play_id": play_id, "duration_ns": totals["duration_ns"], "parts_ns": parts_ns, "critical_path": path}
    return Explanation(facts, tables)


def _constraints(run: Run, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    play = run.play(record["play_id"])
    request = next(request for request in play.requests if request.id == record["request_id"])
    if request is play.lead:
        due_ns = record["due_perf_ns"]
        return [
            {
                "gate": record["gate"] or "admission",
                "of": record["gated_by"],
                "relation": None,
                "delay_ns": 0,
                "perf_ns": due_ns,
                "won": due_ns is not None,
            }
        ]
    siblings = run.records.filter(play_id=play.id).select(
        "request_id", pl.coalesce("start_perf_ns", "end_perf_ns"), "end_perf_ns"
    )
    anchors = {member.id: Anchors(_NOT_SEEN_NS, _NOT_SEEN_NS) for member in play.requests} | {
        request_id: Anchors(start_ns, end_ns) for request_id, start_ns, end_ns in siblings.drop_nulls().rows()
    }
    times_ns: list[int] = []
    deadline(request, play.lead, anchors, times_ns)
    waits = [("floor", play.lead.id, None, times_ns[0] - anchors[play.lead.id].dispatch_ns)]
    edges = [(edge.trigger, edge.parent, edge.relation, edge.delay_ns) for edge in request.edges]
    winner = times_ns.index(record["due_perf_ns"]) if record["due_perf_ns"] in times_ns else None
    return [
        {
            "gate": gate,
            "of": parent,
            "relation": relation,
            "delay_ns": delay_ns,
            "perf_ns": times_ns[number] if times_ns[number] > 0 else None,
            "won": number == winner,
        }
        for number, (gate, parent, relation, delay_ns) in enumerate([*waits, *edges])
    ]


def _explain_request(run: Run, record: dict[str, Any]) -> Explanation:
    def since_origin(at_ns: int | None) -> str:
        return "-" if at_ns is None else f"{(at_ns - run.manifest.origin_perf_ns) / 1e9:,.6f}"

    constraints = _constraints(run, record)
    latest = sorted(constraints, key=lambda c: (not c["won"], -(c["perf_ns"] or 0)))[:_CONSTRAINTS_SHOWN]
    rows = [
        (
            c["gate"] + (f" ({c['relation']})" if c["relation"] else ""),
            c["of"] or "",
            format_ns(c["delay_ns"]),
            since_origin(c["perf_ns"]),
            "sets the deadline" if c["won"] else "",
        )
        for c in latest
    ]
    events = [
        (name.replace("_", " "), since_origin(record[f"{name}_perf_ns"]))
        for name in ("due", "start", "first_token", "last_token", "end")
    ]
    notes = [record["error"]] if record["error"] else []
    if record["queued_ns"] is not None:
        prompt = ", ".join(f"{record[name]:,} {label}" for name, label in PROMPT_PART_LABELS.items() if record[name])
        notes.append(
            f"On replica {record['replica']}: queued {format_ns(record['queued_ns'])}, "
            f"preempted {record['preemptions']} times."
        )
        notes.append(f"Prompt tokens: {prompt}.")
        if record["transfer_ns"] is not None:
            notes.append(
                f"Prefilled on replica {record['prefill_replica']}, which sent "
                f"{record['transferred_tokens']:,} tokens of KV in {format_ns(record['transfer_ns'])}."
            )
    title = f"Request {record['request_id']}: {record['status']}"
    tables = [
        Table(title=title, header=("constraint", "of", "delay", "allows it at (s)", ""), rows=rows),
        Table(header=("event", "at (s)"), rows=events, notes=notes),
    ]
    return Explanation({"record": record, "constraints": constraints}, tables)
