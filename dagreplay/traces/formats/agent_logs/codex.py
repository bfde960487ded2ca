"""Codex rollouts: a file for each thread. A play is a thread with its subagents and forks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import attrs

from dagreplay.traces.chains import ChainedPlays, Session, attach, opaque_name
from dagreplay.traces.files import DamagedFileError, TraceFile
from dagreplay.traces.formats.agent_logs.codex_thread import NEEDED_TYPES, Identity, Row, Thread, identify
from dagreplay.traces.formats.agent_logs.log_rows import BadLogError, LogRows, say_what_is_missing
from dagreplay.traces.reading import Reading
from graphcore.graph import Graph


@attrs.frozen
class _Rollout:
    file: TraceFile
    identity: Identity


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    rows = LogRows(Row, *NEEDED_TYPES)
    plays, absent = ChainedPlays(reading), 0
    for family in _families([_Rollout(file, _identity(file, number, rows)) for number, file in enumerate(files)]):
        threads: dict[str, Thread] = {}
        try:
            for rollout in family:
                identity = rollout.identity
                if identity.id not in threads:
                    threads[identity.id] = Thread(identity)
                threads[identity.id].read(rollout.file, rows, threads)
        except (BadLogError, DamagedFileError) as error:
            reading.invalid.add(str(error))
            continue
        children = sum(bool(thread.identity.parent) for thread in threads.values())
        absent += max(0, len(set().union(*(thread.spawn_calls for thread in threads.values()))) - children)
        plays.add(f"codex-{opaque_name(family[0].identity.id)}", list(_linked(threads)))
        if reading.has_enough(len(plays)):
            break
    reading.invalid.refuse(any_valid=bool(plays))
    say_what_is_missing(reading, rows, absent)
    return plays.graph(files, "Codex")


def _identity(file: TraceFile, number: int, rows: LogRows[Row]) -> Identity:
    """Faults are left for the full reading to name."""
    with suppress(DamagedFileError):
        for _, row, _ in rows.of(file, glance=True):
            return identify(row, f"file {number}")
    return Identity(f"file {number}")


def _families(rollouts: list[_Rollout]) -> list[list[_Rollout]]:
    """In order of their first thread. Within each, a thread comes after the one that it was copied from."""
    origins = {rollout.identity.id: rollout.identity.origin for rollout in rollouts}
    ranked: dict[str, list[tuple[int, _Rollout]]] = defaultdict(list)
    for rollout in sorted(rollouts, key=lambda rollout: rollout.identity.created_ns):
        root, lineage = rollout.identity.id, set()
        while (origin := origins.get(root)) and root not in lineage:
            lineage.add(root)
            root = origin
        ranked[root].append((len(lineage), rollout))
    return [[rollout for _, rollout in sorted(family, key=lambda entry: entry[0])] for family in ranked.values()]


def _linked(threads: dict[str, Thread]) -> Iterator[Session]:
    for thread in threads.values():
        turns, parent = thread.turns, threads.get(thread.identity.parent or "")
        if turns and parent and parent is not thread:
            attach(turns, parent.turns)
        elif turns and not thread.identity.parent:  # A person forked it, so nothing waits for it.
            turns[0].spawned_by = turns[0].history
        yield turns
