"""A measured run, reduced to what a simulation of it needs and to the times that it should reproduce."""

import attrs
import numpy as np
from msgspec.structs import replace

from dagreplay.runs.metrics import per_request
from dagreplay.runs.request_metrics import Floats, Mask
from dagreplay.runs.run import Run
from dagreplay.runs.tally import Tally
from graphcore.errors import InputError
from graphcore.graph import Edge, Graph, Request, make_play
from graphcore.options import ReplayOptions
from graphcore.units import NS_PER_MS
from graphcore.validation import in_dependency_order
from graphcore.wording import counted, option

FEWEST_REQUESTS = 6


@attrs.frozen
class Times:
    """By request index, in milliseconds, with NaN for what is unknown."""

    start_ms: Floats
    first_ms: Floats
    last_ms: Floats
    end_ms: Floats
    cached_tokens: Floats
    replica: Floats

    @classmethod
    def of(cls, tally: Tally, rows: "np.ndarray | slice" = slice(None)) -> "Times":
        column = tally.columns
        start_ns = column["start_perf_ns"] + np.nan_to_num(column["connect_ns"])
        events_ns = start_ns, column["first_token_perf_ns"], column["last_token_perf_ns"], column["end_perf_ns"]
        start_ms, first_ms, last_ms, end_ms = (at_ns[rows] / NS_PER_MS for at_ns in events_ns)
        return cls(start_ms, first_ms, last_ms, end_ms, column["usage_cached_tokens"][rows], column["replica"][rows])


@attrs.frozen
class Observed:
    name: str
    graph: Graph
    """The requests that were sent, with the output lengths that they really had."""
    replay: ReplayOptions
    times: Times
    prompt_tokens: Floats
    gaps: Floats
    """Between its tokens, or 0 if its ITL is unknown."""
    judged: Mask
    """The requests that the fit is held to. The others only load the server."""
    seen_replicas: int
    lanes: Floats
    """The lane of each request, or NaN."""

    @classmethod
    def of(cls, run: Run, most_requests: int) -> "Observed":
        tally = run.tally()
        starts_ns = np.sort(tally.columns["start_perf_ns"])
        until_ns = np.nan_to_num(starts_ns[most_requests], nan=np.inf) if len(starts_ns) > most_requests else np.inf
        loaded = (tally.has_status("ok") | tally.was_cut_short()) & (tally.columns["start_perf_ns"] <= until_ns)
        graph, rows = _as_it_ran(tally.graph, tally, tally.columns["start_perf_ns"] <= until_ns, loaded)
        exact_ms = per_request(tally).exact_ms
        ended = tally.has_status("ok") & (tally.columns["end_perf_ns"] <= until_ns)
        judged = (ended & ~np.isnan(exact_ms["ttft_ms"]))[rows]
        if judged.sum() < FEWEST_REQUESTS:
            remedy = f"Run more, for example with {option('repeat', 4)}."
            if ended.sum() >= FEWEST_REQUESTS:
                remedy = "Measure with streaming, or give a request table its ttft_s."
            elif run.manifest.mode == "imported":
                remedy = "Measure with more requests."
            raise InputError(
                f"{run.folder} has {counted(int(judged.sum()), 'ok request')} with token times, and a fit needs "
                f"{FEWEST_REQUESTS}. {remedy}"
            )
        outputs = np.array([request.output_length for request in graph.requests], float)
        streamed_all = ~(tally.columns["streamed_tokens"][rows] < outputs)
        return cls(
            str(run.folder),
            graph,
            ReplayOptions(lanes=None if run.admissions else run.manifest.replay.lanes, on_error="continue"),
            Times.of(tally, rows),
            np.array([request.input_length for request in graph.requests], float),
            np.where(np.isnan(exact_ms["itl_ms"][rows]) | ~streamed_all, 0, outputs - 1),
            judged,
            run.manifest.replicas,
            tally.columns["lane"][rows],
        )

    def in_step(self) -> "Observed":
        """The same run, in which each request waits for its measured start and for its parents, and for nothing else.

        A simulation of it meets each request with the neighbours that it really had, so the comparison has little
        noise. But a server that is too fast then idles, where the real load would have followed it.
        """
        starts_ns = np.round((self.times.start_ms - self.times.start_ms.min()) * NS_PER_MS).astype(np.int64).tolist()
        by_lane: dict[object, list[tuple[int, Request]]] = {}
        last_ids: dict[float, str] = {}
        for first_index, play in sorted(
            self.graph.indexed_plays(), key=lambda pair: starts_ns[pair[0] + pair[1].lead_row]
        ):
            lane = self.lanes[first_index]
            members = by_lane.setdefault(play.id if np.isnan(lane) else lane, [])
            hand_over = (Edge(last_ids[lane], "completion", 0, "replay_barrier"),) if members else ()
            last_ids[lane] = play.requests[np.argmax(self.times.end_ms[first_index:][: len(play.requests)])].id
            for index, request in enumerate(play.requests, first_index):
                edges = tuple(replace(edge, delay_ns=0) for edge in request.edges) or hand_over
                members.append((index, replace(request, not_before_ns=starts_ns[index], edges=edges)))
        rows = [index for members in by_lane.values() for index, _ in members]
        plays = (make_play(str(lane), tuple(request for _, request in members)) for lane, members in by_lane.items())
        return Observed(
            self.name,
            Graph(tuple(plays), self.graph.prompts.select(rows)),
            ReplayOptions(on_error="continue"),
            Times(*(values[rows] for values in attrs.astuple(self.times))),
            self.prompt_tokens[rows],
            self.gaps[rows],
            self.judged[rows],
            self.seen_replicas,
            self.lanes[rows],
        )


def _as_it_ran(graph: Graph, tally: Tally, sent: Mask, loaded: Mask) -> tuple[Graph, np.ndarray]:
    """Also gives the old index of each request. One that failed keeps its place in the graph, with no output."""
    outputs = np.where(loaded, tally.columns["usage_completion_tokens"], 0)
    plays, rows = [], []
    for first_index, play in graph.indexed_plays():
        kept: set[str] = set()
        for request in in_dependency_order(play.requests):
            if sent[graph.index_of[request.id]] and all(edge.parent in kept for edge in request.edges):
                kept.add(request.id)
        members = [(index, request) for index, request in enumerate(play.requests, first_index) if request.id in kept]
        if members:
            resized = (r if np.isnan(outputs[i]) else replace(r, output_length=int(outputs[i])) for i, r in members)
            plays.append(make_play(play.id, tuple(resized)))
            rows += [index for index, _ in members]
    return Graph(tuple(plays), graph.prompts.select(rows)), np.array(rows, np.int64)
