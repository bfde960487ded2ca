"""graph.jsonl: the prefix tree on its first line, then a play to a line."""

import hashlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import msgspec

from dagreplay.support.collector import collector_paused
from dagreplay.support.ownership import RUN_FILES
from graphcore.errors import InputError
from graphcore.graph import Graph, Play
from graphcore.prefix_tree import PrefixTree

_PLAYS_PER_WRITE = 256
_encoder = msgspec.json.Encoder(enc_hook=array.tolist)


def _chunks(graph: Graph) -> Iterator[bytes]:
    yield _encoder.encode(attrs.asdict(graph.prompts, recurse=False)) + b"\n"
    for first in range(0, len(graph.plays), _PLAYS_PER_WRITE):
        yield _encoder.encode_lines(graph.plays[first : first + _PLAYS_PER_WRITE])


def write_graph(graph: Graph, file: BinaryIO | None = None) -> str:
    """Returns the graph's digest, which does not depend on the format that it was read from."""
    digest = hashlib.sha256()
    for chunk in _chunks(graph):
        digest.update(chunk)
        if file:
            file.write(chunk)
    return digest.hexdigest()


def checked_content(path: Path, digest: str) -> bytes:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise InputError(f"{path}: does not match the digest in run.json. Restore the folder from a copy.")
    return content


def decode_graph(content: bytes) -> Graph:
    plays_at = content.index(b"\n") + 1
    tree = msgspec.json.decode(content[:plays_at])
    for name, value in tree.items():
        if name not in ("block_tokens", "scope"):
            tree[name] = array("Q" if name == "ids" else "q", value)
    plays = msgspec.json.Decoder(Play).decode_lines(memoryview(content)[plays_at:])
    return Graph(tuple(plays), PrefixTree(**tree))


class Replayed(msgspec.Struct):
    """What run.json says of its graph, in every format version."""

    trace_digest: str
    options: dict[str, Any]
    mode: str = ""
    cautions: list[str] = []


def read_replayed(folder: Path) -> tuple[Graph, Replayed]:
    """A run folder's graph, and how it was replayed."""
    manifest_name, _, graph_name, *_ = RUN_FILES
    try:
        manifest = msgspec.json.decode((folder / manifest_name).read_text(encoding="utf-8-sig"), type=Replayed)
        with collector_paused():
            return decode_graph(checked_content(folder / graph_name, manifest.trace_digest)), manifest
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise InputError(f"{folder} is damaged ({error}). Restore it from a copy.") from None


def find_play(content: bytes, play_id: str) -> Play:
    """One play from the file's content, without decoding the others."""
    start = content.index(b"\n[" + _encoder.encode(play_id) + b",") + 1
    return msgspec.json.decode(content[start : content.index(b"\n", start)], type=Play)
