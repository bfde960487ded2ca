"""A profile in place of a trace: its plays are generated as it is read."""

from collections.abc import Sequence

from dagreplay.traces.files import TraceFile
from dagreplay.traces.generating.building import generated_graph
from dagreplay.traces.generating.profile_file import read_profile
from dagreplay.traces.reading import Reading
from graphcore.graph import Graph


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    (file,) = files
    graph, pauses = generated_graph(read_profile(file.path, file.name), reading.next_scope())
    reading.pauses.update(pauses)
    return graph
