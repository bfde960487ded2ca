"""Finds the traces in a folder, among whatever else it holds."""

import os
from collections.abc import Iterable
from pathlib import Path

from dagreplay.support.ownership import is_demo, kind_of
from dagreplay.traces.detection import CLAUDE_CODE, Format, detect
from dagreplay.traces.files import DamagedFileError, TraceFile
from dagreplay.traces.reading import Reading
from graphcore.errors import InputError
from graphcore.wording import counted

Found = tuple[TraceFile, Format]

_TRACE_ENDINGS = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz")
_LOG_ENDINGS = (".jsonl", ".jsonl.gz")
_SQLITE_SIDE_FILES = ("-wal", "-shm")
_BACKUP_ENDINGS = ("~", ".bak", ".orig")
_LOG_FOLDERS_IN_AN_AGENTS_HOME = ("projects", "sessions", "archived_sessions")
_HEAD_WITH_SESSION_ID_BYTES = 4096


def traces_in(folder: Path, reading: Reading) -> list[Found]:
    paths = _paths_below(folder)
    outcomes = {path: _detected(path) for path in paths if path.name.endswith(_LOG_ENDINGS)}
    logs = {path for path, outcome in outcomes.items() if isinstance(outcome, Format) and outcome.is_agent_log}
    agents_own = _agents_own_folders(folder, logs)
    found, skipped, broken = [], [], []
    log_folders = {log.parent for log in logs}
    for path in paths:
        if isinstance(outcomes.get(path), DamagedFileError) and path.parent in log_folders:
            broken.append(str(outcomes[path]))  # Most likely a log too.
        elif path not in logs and agents_own and not agents_own.isdisjoint(path.parents):
            skipped.append(path.name)
        elif isinstance(outcome := outcomes.get(path) or _detected(path), Format):
            found.append((TraceFile(str(path), path), outcome))
        elif outcome and not logs and path.name.lower().endswith(_TRACE_ENDINGS):
            broken.append(str(outcome))  # A broken trace must not vanish from the run.
        else:
            skipped.append(path.name)
    for fault in broken:
        reading.invalid.add(fault, "file")
    reading.invalid.refuse(any_valid=bool(found))
    if not found:
        raise InputError(*broken, f"{folder}: holds no trace file. Name the folder that has the traces or logs.")
    if skipped:
        names = ", ".join(skipped[:3]) + ", ..." * (len(skipped) > 3)
        reading.note(f"skipped {counted(len(skipped), 'file')} that held no trace.", str(folder), f"({names})")
    if packed := sum(name.endswith(".jsonl.zst") for name in skipped):
        reading.estimate(f"Left out, since only gzip is read directly: {counted(packed, '.jsonl.zst file')}.")
    return found


def subagents_of(file: TraceFile, kind: Format) -> list[Found]:
    """Claude Code keeps a session's subagents in files of their own: below it, or in older versions beside it."""
    if kind is not CLAUDE_CODE:
        return []
    session = file.path.name.partition(".")[0]
    below = sorted((file.path.parent / session / "subagents").rglob("agent-*.jsonl*"))
    beside = sorted(file.path.parent.glob("agent-*.jsonl*"))
    return [
        (child, kind)
        for path in (*below, *beside)
        if path.name.endswith(_LOG_ENDINGS) and _detected(path) is kind
        for child in [TraceFile(str(path), path)]
        if path.parent != file.path.parent or os.fsencode(f'"{session}"') in child.head(_HEAD_WITH_SESSION_ID_BYTES)
    ]


def _detected(path: Path) -> Format | InputError | None:
    if path.name.endswith(_BACKUP_ENDINGS) or path.is_fifo():
        return None
    try:
        return detect(TraceFile(str(path), path))
    except InputError as error:
        return error.with_traceback(None)


def _agents_own_folders(folder: Path, logs: Iterable[Path]) -> set[Path]:
    """Where an agent keeps its settings, keys, tool results and copies of the user's files. Only its logs are read."""
    sessions = {log.with_name(log.name.partition(".")[0]) for log in logs}
    above = {
        parent for directory in {session.parent for session in sessions} for parent in (directory, *directory.parents)
    }
    homes = {
        parent.parent for parent in above - {folder, *folder.parents} if parent.name in _LOG_FOLDERS_IN_AN_AGENTS_HOME
    }
    return sessions | homes


def _paths_below(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check its permissions.")

    paths = []
    seen = {folder.resolve()}

    def is_new(path: Path) -> bool:
        """A link must not bring in a trace twice."""
        real = Path(os.path.realpath(path))
        if path.name.startswith((".", "__MACOSX")) or path.name.endswith(_SQLITE_SIDE_FILES) or real in seen:
            return False
        seen.add(real)
        return True

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in sorted(folders) if is_new(path := Path(parent, name)) and not _is_result(path)]
        paths += [path for name in sorted(names) if is_new(path := Path(parent, name))]
    return sorted(paths, key=Path.as_posix)


def _is_result(folder: Path) -> bool:
    """Such as those under runs/, when the trace is the working directory."""
    return bool(kind_of(folder)) or is_demo(folder)
