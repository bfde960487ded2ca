"""`verify`: holds a run folder to the contract."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import attrs

from dagreplay.runs import audit
from dagreplay.runs.admission_audit import log_faults, queue_faults
from dagreplay.runs.admissions import admitted, malformed
from dagreplay.runs.layout import ADMISSIONS, Manifest, Outcome
from dagreplay.runs.run import Run, RunLike, open_unchecked
from dagreplay.support.collector import collector_paused
from dagreplay.support.display import Displayable, Table
from graphcore.record import Record
from graphcore.units import s_to_ns

_BREACHES_KEPT = 1000
_BREACHES_SHOWN = 10


@attrs.frozen(repr=False)
class Verification(Displayable):
    folder: str
    complete: bool
    requests: int
    records: int
    breaches: list[str]
    run_outcome: Outcome
    run_verdict: str

    @property
    def exit_code(self) -> int:
        return int(not self)

    @property
    def verdict(self) -> str:
        if self.breaches:
            return f"BREACH in {self.folder}"
        if self.complete:
            return f"VERIFIED: {self.requests:,} requests recorded once, every deadline recomputed, none early"
        of_all = f" of {self.requests:,}" * (self.requests != self.records)
        return f"INCOMPLETE: {self.records:,}{of_all} records, with no breach among them"

    def __bool__(self) -> bool:
        return self.complete and not self.breaches

    def to_dict(self) -> dict[str, Any]:
        return {"verified": bool(self), **attrs.asdict(self)}

    def tables(self) -> list[Table]:
        more = ["More follow; --json lists them."] * (len(self.breaches) > _BREACHES_SHOWN)
        outcome = [] if self.run_outcome == "ok" else [f"The run's own verdict: {self.run_verdict}"]
        return [Table(title=self.verdict, notes=[*self.breaches[:_BREACHES_SHOWN], *more, *outcome])]


def verify(run: RunLike) -> Verification:
    """Recompute every deadline, the drain and the metrics from a run's records. The result is true if they hold."""
    name = str(run.folder if isinstance(run, Run) else run)
    opened = open_unchecked(run.home if isinstance(run, Run) else Path(run))
    manifest, records = opened.manifest, opened.read_records()
    with collector_paused():
        found = [*islice(_breaches(opened, records), _BREACHES_KEPT)]
        found += opened.damage(records)
    requests = len(records if manifest.replay.steady else opened.graph.requests)
    return Verification(name, manifest.complete, requests, len(records), found, manifest.outcome, manifest.verdict)


def _breaches(run: Run, records: Sequence[Record]) -> Iterator[str]:
    graph, replay, terms = run.graph, run.manifest.replay, _terms(run.manifest)
    by_id = {record.request_id: record for record in records}
    if not (replay.steady or replay.rate):
        yield from audit.request_faults(graph.plays, records, by_id, terms)
        yield from queue_faults(graph.plays, by_id, terms)
    elif faults := list(malformed(graph, run.admissions)):
        yield from (f"{ADMISSIONS}: {fault}" for fault in faults)
    else:
        log = [admitted(graph, admission) for admission in run.admissions]
        yield from log_faults(log, len(graph.plays), s_to_ns(replay.warmup_s or 0), by_id, terms)
        yield from audit.request_faults([e.play for e in log] if replay.steady else graph.plays, records, by_id, terms)


def _terms(manifest: Manifest) -> audit.Terms:
    replay, window = manifest.replay, manifest.window
    cut_off_due_ns = manifest.origin_perf_ns + s_to_ns(replay.cut_off_s) if replay.cut_off_s else None
    return audit.Terms(
        origin_ns=manifest.origin_perf_ns,
        lanes=replay.lanes,
        on_error=replay.on_error,
        cut_off=bool(manifest.cut_off),
        complete=manifest.complete,
        cut_off_due_ns=window.give_up_ns if window else cut_off_due_ns,
        steady=replay.steady,
        window=window,
        ended_as_planned=bool(manifest.cut_off and manifest.cut_off.planned),
        template_tokens=[
            {name: model["template_tokens"] for name, model in endpoint.get("models", {}).items()}
            for endpoint in manifest.server.get("endpoints", [])
        ],
    )
