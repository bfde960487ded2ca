"""The batching model as the driver sees it: routes each request, and fills in its record."""

from graphcore.engine import Release
from graphcore.record import Record
from sim.batching.cache import BlockPath, Lease, Segment
from sim.batching.fleet import Fleet
from sim.batching.replica import Replica
from sim.batching.routers import ROUTERS, CustomRouter, custom
from sim.batching.sequence import Sequence
from sim.clock import STEP_END, Clock
from sim.config import Batching
from sim.server import Finish, Prompts, succeed


class Cluster:
    def __init__(
        self, config: Batching, prompts: Prompts, clock: Clock, finish: Finish, router: CustomRouter | None = None
    ) -> None:
        self._config, self._prompts, self._clock, self._finish = config, prompts, clock, finish
        self._largest_tokens = config.largest_request_tokens
        self._segments: dict[int, Segment] = {}
        self._fleet = fleet = Fleet(config.replicas, config.block_tokens)
        fleet.replicas += (
            Replica(number, config, clock, self._explain_prompt, self._succeed, fleet.prefilling)
            for number in range(config.replicas)
        )
        self._route = custom(router, fleet) if router else ROUTERS[config.router](config, fleet)

    def submit(self, release: Release) -> Sequence:
        request, now_ns, fleet = release.request, self._clock.now_ns, self._fleet
        prompt = request.input_length
        lease = Lease(self._path(release.index, prompt))
        sequence = Sequence(release, lease, prompt, prompt + request.output_length, prompt, now_ns)
        number = release.record.replica = self._route(sequence, now_ns)
        if sequence.final_length > self._largest_tokens:
            self._clock.call_at(now_ns, STEP_END, self._refuse, sequence)
        else:
            fleet.requests[number] += 1
            fleet.prompt_tokens[number] += prompt
            fleet.replicas[number].submit(sequence, now_ns)
        return sequence

    def stamp_progress(self) -> None:
        for replica in self._fleet.replicas:
            replica.stamp_progress(self._clock.now_ns)

    def sample(self, now_ns: int) -> list[tuple[int, ...]]:
        rows: list[tuple[int, ...]] = []
        for replica, requests in zip(self._fleet.replicas, self._fleet.requests, strict=True):
            if requests:
                replica.catch_up(now_ns)
            cache, waiting = replica.cache, len(replica.waiting)
            held = self._config.kv_blocks - cache.free - cache.evictable
            rows.append((now_ns, replica.number, requests - waiting, waiting, held, cache.evictable, cache.host_used))
        return rows

    def _path(self, index: int, prompt_tokens: int) -> BlockPath:
        """The prompt's whole blocks. One belongs to the segment in which its last token lies."""
        ours, theirs = self._config.block_tokens, self._prompts.block_tokens
        path = []
        reached = 0
        for number, _, end in self._prompts.path(index):
            end *= theirs
            end = (end if end < prompt_tokens else prompt_tokens) // ours
            if end > reached:
                segment = self._segments.get(number)
                if segment is None:
                    segment = self._segments[number] = Segment(reached, reached, {})
                path.append((segment, end))
                reached = end
        return path

    def _explain_prompt(self, replica: Replica, sequence: Sequence, cached: int, stored: int) -> None:
        """Says why each part of the prompt is, or is not, a hit."""
        block_tokens, path, record = self._config.block_tokens, sequence.lease.path, sequence.release.record
        if self._fleet.prefilling:
            self._fleet.refresh_growth(self._clock.now_ns, replica.number)
        seen = 0
        for segment, end in path:
            if segment.seen < end:
                seen = segment.seen
                break
            seen = end
        seen = min(seen, (sequence.prompt_length - 1) // block_tokens)
        anywhere = stored
        if seen > stored:
            anywhere = self._fleet.deepest_elsewhere(replica.number, path, stored, seen, self._clock.now_ns)
        record.usage_cached_tokens = stored * block_tokens
        record.device_hit_tokens = cached * block_tokens
        record.host_hit_tokens = (stored - cached) * block_tokens
        record.other_replica_tokens = (anywhere - stored) * block_tokens
        record.evicted_tokens = (seen - anywhere) * block_tokens
        record.unseen_tokens = sequence.prompt_length - seen * block_tokens

    def _succeed(self, replica: Replica, sequence: Sequence, now_ns: int) -> None:
        self._fleet.requests[replica.number] -= 1
        self._fleet.prompt_tokens[replica.number] -= sequence.prompt_length
        record = sequence.release.record
        succeed(record, sequence.release.request, now_ns)
        record.end_perf_ns, record.preemptions = now_ns, sequence.preemptions
        record.queued_ns, record.requeued_ns = sequence.queued_ns, sequence.requeued_ns
        self._finish(record)

    def _refuse(self, sequence: Sequence) -> None:
        record: Record = sequence.release.record
        limit = "context" if sequence.final_length > self._config.context_tokens else "KV pool"
        record.status, record.end_perf_ns = "error", self._clock.now_ns
        record.error = f"needs {sequence.final_length} tokens, which is more than the server's {limit} holds"
        self._finish(record)
