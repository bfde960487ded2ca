"""Writes any trace as agentic Mooncake v2."""

import gzip
import hashlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.structs import replace

from dagreplay.support.basics import PathLike, log
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from dagreplay.support.progress import progress_bar
from dagreplay.traces.formats.agentic import SCHEMA_NAME, AgenticRow, EdgeRow, Header, HeaderSource
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import TraceLike, loaded_without_summary
from graphcore.graph import Edge, Graph
from graphcore.prefix_tree import FILE_SCOPE
from graphcore.transforms import TraceOptions
from graphcore.units import NS_PER_MS
from graphcore.wording import counted, option

_encode = msgspec.json.Encoder().encode


@with_keywords
def convert(
    trace: TraceLike, out: PathLike, *, overwrite: bool = False, shaping: TraceOptions, read_options: ReadOptions
) -> Path:
    """Write a trace to `out` as agentic Mooncake v2, gzipped if the name ends in .gz.

    A journal or branch log keeps its lengths, timing and prefix sharing, and none of its text.
    """
    loaded = loaded_without_summary(trace, shaping, read_options)
    loaded.warn_of_estimates()
    graph, path = loaded.graph, Path(out)
    require_replaceable(path, overwrite=overwrite, inputs=loaded.files)
    if lost := sum(bool(frozen.unreplayable) for frozen in graph.frozen_inputs.values()):
        log.warning(
            f"To keep the graph whole, a one-token prompt stands in for {counted(lost, 'unreplayable branch')}."
        )
    if repeating := sum(bool(request.reply_tokens) for request in graph.requests):
        log.warning(
            f"The key reply_tokens, in {counted(repeating, 'row')}, is dagreplay's own, and AIPerf refuses unknown "
            f"keys. To leave it out, use {option('cached_replies', 'never')}."
        )
    digest = hashlib.sha256()
    for play in graph.plays:
        digest.update(
            _encode([play.id, [(r.id, r.input_length, r.output_length, _as_written(r.edges)) for r in play.requests]])
        )
    source = HeaderSource("dagreplay", digest.hexdigest())
    header = Header(SCHEMA_NAME, 2, graph.prompts.block_tokens, "local", source)
    with (
        replacing(path) as file,
        gzip.GzipFile("", "wb", 4, file, mtime=0) if path.suffix == ".gz" else file as stream,
        progress_bar("Writing", len(graph.plays)) as show,
    ):
        stream.write(_encode(header) + b"\n")
        for done, lines in enumerate(_play_lines(graph)):
            stream.writelines(lines)
            show(done)
    return path


def _as_written(edges: tuple[Edge, ...]) -> list[Edge]:
    """The format cannot say that an edge was inferred, so the digest does not either."""
    return [replace(edge, inferred=False) if edge.inferred else edge for edge in edges]


def _play_lines(graph: Graph) -> Iterator[Iterator[bytes]]:
    tree = graph.prompts
    # One file's ids stay as they are, if each names one block. Otherwise they would collide, so they are numbered anew.
    distinct = set(tree.scope) == {FILE_SCOPE} and len(np.unique(tree.ids)) == len(tree.ids)
    span_ids = tree.hash_ids if distinct else tree.block_numbers

    def line(index: int, ordinal: int) -> bytes:
        request = graph.requests[index]
        row = AgenticRow(
            request.id,
            graph.plays[ordinal].id,
            request.session_id,
            request.model,
            request.input_length,
            request.output_length,
            Raw(_encode(list(chain.from_iterable([span_ids(*span) for span in tree.path(index)])))),
            request.not_before_ns / NS_PER_MS,
            [EdgeRow(e.parent, e.trigger, e.delay_ns / NS_PER_MS, e.relation) for e in request.edges],
            ordinal,
            None if request.recorded_ns is None else request.recorded_ns / NS_PER_MS,
            request.reply_tokens,
            **(request.carried or {}),  # type: ignore[arg-type]
        )
        return _encode(row) + b"\n"

    for ordinal, (first, play) in enumerate(graph.indexed_plays()):
        yield (line(index, ordinal) for index in range(first, first + len(play.requests)))
