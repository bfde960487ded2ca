"""A run as a Perfetto trace: a track for each session, and an arrow from each request's gate."""

from itertools import count
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from dagreplay.runs.run import Run
from dagreplay.support.progress import progress_bar

_PACKETS_PER_WRITE = 4096
_ANNOTATED = ("status", "error", "gate", "gated_by", "input_length", "output_length", "usage_cached_tokens", "replica")


class _Tracks:
    """Slices on one track must nest, so a request that overlaps its session's last gets another."""

    def __init__(self, trace: Any) -> None:
        self.trace = trace
        self._uuids = count(1)
        self._plays: dict[str, int] = {}
        self._free_at_ns: dict[tuple[str, str], dict[int, int]] = {}

    def take(self, play: str, session: str, start_ns: int, end_ns: int) -> int:
        if play not in self._plays:
            self._plays[play] = self._describe(play, None)
        tracks = self._free_at_ns.setdefault((play, session), {})
        uuid = next((uuid for uuid, free_ns in tracks.items() if free_ns <= start_ns), None)
        uuid = uuid or self._describe(session, self._plays[play])
        tracks[uuid] = end_ns
        return uuid

    def _describe(self, name: str, parent: int | None) -> int:
        uuid = next(self._uuids)
        self.trace.packet.add(track_descriptor={"uuid": uuid, "name": name, "parent_uuid": parent})
        return uuid


def write_perfetto(run: Run, file: BinaryIO) -> None:
    trace, origin_ns = Trace(), run.manifest.origin_perf_ns
    tracks = _Tracks(trace)
    sent = run.records.drop_nulls(["start_perf_ns", "end_perf_ns"]).sort("start_perf_ns", "end_perf_ns")
    flows: dict[str, list[int]] = {}
    for flow, (gate, gated_by) in enumerate(sent.select("gate", "gated_by").iter_rows(), 1):
        if gate in ("dispatch", "completion"):
            flows.setdefault(gated_by, []).append(flow)

    def event(track: int, at_ns: int, kind: int) -> Any:
        packet = trace.packet.add()
        packet.timestamp, packet.trusted_packet_sequence_id = max(0, at_ns - origin_ns), 1
        made = packet.track_event
        made.type, made.track_uuid = kind, track
        return made

    columns = (
        "request_id",
        "play_id",
        "session_id",
        "start_perf_ns",
        "first_token_perf_ns",
        "end_perf_ns",
        *_ANNOTATED,
    )
    with progress_bar("Exporting", len(sent)) as show:
        for flow, (request_id, play, session, start_ns, first_ns, end_ns, *notes) in enumerate(
            sent.select(columns).iter_rows(), 1
        ):
            track = tracks.take(play, session, start_ns, end_ns)
            begin = event(track, start_ns, TrackEvent.TYPE_SLICE_BEGIN)
            begin.name = request_id
            begin.flow_ids.extend(flows.get(request_id, ()))
            begin.terminating_flow_ids.append(flow)
            for name, value in zip(_ANNOTATED, notes, strict=True):
                if isinstance(value, str):
                    begin.debug_annotations.add(name=name, string_value=value)
                elif value is not None:
                    begin.debug_annotations.add(name=name, int_value=value)
            if first_ns is not None:
                event(track, start_ns, TrackEvent.TYPE_SLICE_BEGIN).name = "to first token"
                event(track, first_ns, TrackEvent.TYPE_SLICE_END)
            event(track, end_ns, TrackEvent.TYPE_SLICE_END)
            if len(trace.packet) >= _PACKETS_PER_WRITE:  # Serialised traces concatenate into one.
                file.write(trace.SerializeToString())
                trace = tracks.trace = Trace()
                show(flow)
    file.write(trace.SerializeToString())
