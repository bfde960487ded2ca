"""Finds the recorded calls that had a given input, or else the nearest one and where the two differ."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from dagreplay.journal.snapshot import NO_LINK, Snapshot, StoredCall
from dagreplay.traces.formats.recordings.commits import Commit
from graphcore.graph import Endpoint
from graphcore.tree_builder import common_length
from live.json_text import decode_fields, decode_readable
from live.protocols import PROTOCOLS

_DELIVERY_KEYS = {"stream", "stream_options", "store", "background", "service_tier"}
_LABEL_KEYS = {"metadata", "client_metadata", "user", "safety_identifier"}
_CACHE_KEYS = {"cache_control", "cache_salt", "prompt_cache_key", "prompt_cache_retention"}
_IGNORED_KEYS = _DELIVERY_KEYS | _LABEL_KEYS | _CACHE_KEYS
"""They cannot change what the model says, and many differ from run to run."""
_CHARS_BEFORE, _CHARS_AFTER = 30, 60
_PROMPT_STEP_BYTES = 1024
_ABSENT = object()


class _Path(Struct, eq=False, gc=False):
    """The preamble and the history of some inputs, up to one entry."""

    parent: "_Path | None"
    entry: bytes
    """As canonical JSON."""
    depth: int

    def entries(self) -> list[bytes]:
        found, path = [], self
        while path.parent:
            found.append(path.entry)
            path = path.parent
        return found[::-1]


Key = tuple[Endpoint, _Path, bytes]
"""The last part is the rest of the body, as canonical JSON."""


class Nearest(Struct):
    calls: list[Commit]
    difference: str | None
    """None if the input is the same."""


class RecordedInputs:
    def __init__(self, commits: Sequence[Commit]) -> None:
        self._root = _Path(None, b"", 0)
        self._paths: dict[tuple[_Path, bytes], _Path] = {}
        self._calls: dict[Key, list[Commit]] = {}
        by_link: dict[Endpoint, dict[int, _Path]] = {name: {NO_LINK: self._root} for name in PROTOCOLS}
        entry_of, settings_of = cache(_canonical_entry), cache(_canonical_settings)
        for commit in commits:
            if not (call := commit.call):
                continue
            known, path = by_link[call.endpoint], self._root
            if call.endpoint == "completions":
                for entry in _canonical_entries(call.endpoint, call.pieces()):
                    path = self._step(path, entry)
            else:
                path, fresh = _known_and_fresh(call, known)
                for link in fresh:
                    entry = entry_of(call.endpoint, _key_at(call.endpoint, path.depth), call.history.piece[link])
                    path = known[link] = self._step(path, entry)
            self._calls.setdefault((call.endpoint, path, settings_of(call.endpoint, call.envelope)), []).append(commit)

    def _step(self, path: _Path, entry: bytes) -> _Path:
        return self._paths.setdefault((path, entry), _Path(path, entry, path.depth + 1))

    def nearest(self, asked: Snapshot) -> Nearest | None:
        """None if no call of that protocol was recorded."""
        endpoint = asked.endpoint
        entries, settings = _canonical_entries(endpoint, asked.pieces), _canonical_settings(endpoint, asked.envelope)
        path: _Path | None = self._root
        for entry in entries:
            path = path and self._paths.get((path, entry))
        if path and (calls := self._calls.get((endpoint, path, settings))):
            return Nearest(calls, None)
        if not (key := self._least_different(endpoint, entries, settings)):
            return None
        ours, theirs = _as_body(endpoint, entries, settings), _as_body(endpoint, key[1].entries(), key[2])
        return Nearest(self._calls[key], next(_differences(ours, theirs, ""), None))

    def _least_different(self, endpoint: Endpoint, entries: list[bytes], settings: bytes) -> Key | None:
        """The input with the fewest entries to change, add or drop, and then with the most alike of those."""
        wanted = set(entries)
        shared, first_stray = {self._root: 0}, {self._root: self._root}
        for (parent, entry), path in self._paths.items():
            shared[path] = shared[parent] + (entry in wanted)
            is_first = entry not in wanted and first_stray[parent] is self._root
            first_stray[path] = path if is_first else first_stray[parent]
        distances = {key: max(len(entries), key[1].depth) - shared[key[1]] for key in self._calls if key[0] == endpoint}
        least = min(distances.values(), default=0)

        def likeness(key: Key) -> tuple[int, bool]:
            stray = first_stray[key[1]]
            ours = entries[stray.depth - 1] if 0 < stray.depth <= len(entries) else b""
            return common_length(ours, stray.entry) + common_length(ours[::-1], stray.entry[::-1]), key[2] == settings

        return max((key for key, distance in distances.items() if distance == least), key=likeness, default=None)


def _known_and_fresh(call: StoredCall, known: dict[int, _Path]) -> tuple[_Path, list[int]]:
    link, fresh = call.last_link, []
    while link not in known:
        fresh.append(link)
        link = call.history.parent[link]
    return known[link], fresh[::-1]


def _key_at(endpoint: Endpoint, depth: int) -> str:
    protocol = PROTOCOLS[endpoint]
    return protocol.preamble_keys[depth] if depth < len(protocol.preamble_keys) else protocol.history_key


def _decoded(data: bytes | Raw) -> Any:
    try:
        return decode_readable(data or b"null", object)
    except (ValueError, RecursionError):  # Such as text that is not UTF-8.
        return bytes(data).decode(errors="replace")


def _canonical_entry(endpoint: Endpoint, key: str, piece: bytes) -> bytes:
    return msgspec.json.encode(PROTOCOLS[endpoint].comparable(key, _decoded(piece)) or None, order="sorted")


def _canonical_entries(endpoint: Endpoint, pieces: list[bytes]) -> list[bytes]:
    if endpoint != "completions":
        return [_canonical_entry(endpoint, _key_at(endpoint, depth), piece) for depth, piece in enumerate(pieces)]
    prompt = msgspec.json.encode(_decoded(b"".join(pieces[1:])))
    steps = [prompt[at : at + _PROMPT_STEP_BYTES] for at in range(0, len(prompt), _PROMPT_STEP_BYTES)]
    return [_canonical_entry(endpoint, "tools", pieces[0]), *steps]


def _canonical_settings(endpoint: Endpoint, envelope: bytes) -> bytes:
    protocol = PROTOCOLS[endpoint]
    left_out = {*_IGNORED_KEYS, *protocol.preamble_keys, protocol.history_key}
    settings = {key: _decoded(value) for key, value in decode_fields(envelope).items() if key not in left_out}
    return msgspec.json.encode({key: value for key, value in settings.items() if value is not None}, order="sorted")


def _as_body(endpoint: Endpoint, entries: list[bytes], settings: bytes) -> dict[str, Any]:
    protocol = PROTOCOLS[endpoint]
    history = entries[len(protocol.preamble_keys) :]
    return {
        **_decoded(settings),
        **{key: _decoded(entry) for key, entry in zip(protocol.preamble_keys, entries, strict=False)},
        protocol.history_key: _decoded(b"".join(history)) if endpoint == "completions" else [*map(_decoded, history)],
    }


def _differences(ours: Any, theirs: Any, place: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in {**ours, **theirs}:
            yield from _differences(ours.get(key, _ABSENT), theirs.get(key, _ABSENT), f"{place}.{key}".lstrip("."))
    elif isinstance(ours, list) and isinstance(theirs, list):
        for at in range(max(len(ours), len(theirs))):
            pair = (side[at] if at < len(side) else _ABSENT for side in (ours, theirs))
            yield from _differences(next(pair), next(pair), f"{place}[{at}]")
    elif isinstance(ours, str) and isinstance(theirs, str) and ours != theirs:
        at = common_length(ours, theirs)
        yield f"at {place}, character {at + 1:,}: this has {_excerpt(ours, at)}, and that had {_excerpt(theirs, at)}"
    elif ours != theirs:
        yield f"at {place}: this has {_excerpt(ours)}, and that had {_excerpt(theirs)}"


def _excerpt(value: object, at: int = 0) -> str:
    if value is _ABSENT or value is None:
        return "nothing"
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    start, end = max(0, at - _CHARS_BEFORE), at + _CHARS_AFTER
    shown = "..." * bool(start) + text[start:end] + "..." * (end < len(text))
    return repr(shown) if isinstance(value, str) else shown
