"""One pool of the batching model, as the driver sees it: routes each request, and fills in its record."""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial

from graphcore.engine import Release
from graphcore.graph import total_tokens
from sim.batching.cache import BlockPath, Segment
from sim.batching.costs import StepCosts
from sim.batching.decoders import new_decoders
from sim.batching.fleet import Fleet, Role
from sim.batching.policies import POLICIES, DecodeFirst
from sim.batching.queues import RANKERS, custom_ranker
from sim.batching.replica import Replica, StretchLog
from sim.batching.request import ServedRequest
from sim.batching.routers import ROUTERS, custom
from sim.clock import STEP_END, Clock
from sim.config import Batching
from sim.server import Finish, Functions, Prompts, RepeatedReplies, Unfinished, succeed


class Cluster:
    def __init__(
        self,
        config: Batching,
        prompts: Prompts,
        replies: RepeatedReplies,
        clock: Clock,
        finish: Finish,
        functions: Functions,
        log: StretchLog | None = None,
        role: Role = "both",
    ) -> None:
        self._config, self._prompts, self._replies, self._clock, self._finish = config, prompts, replies, clock, finish
        pool, first_number, key_prefix = config.as_pool(), 0, ""
        if config.prefill and role == "prefill":
            pool, first_number, key_prefix = config.prefill, config.replicas, "prefill."
        self._pool, self._largest_tokens = pool, config.largest_request_tokens
        self._segments_of_copy: defaultdict[int, dict[int, Segment]] = defaultdict(dict)
        self._fleet = fleet = Fleet(pool.replicas, pool.block_tokens, clock.now_ns, role)
        router, order = functions.get(f"{key_prefix}router"), functions.get(f"{key_prefix}queue")
        self._rank = custom_ranker(order) if order else RANKERS[pool.queue]
        costs = StepCosts(pool.step, config.speculation)
        policy = DecodeFirst if role == "decode" else POLICIES[pool.scheduler]  # An arrival there has no prefill.
        for number in range(pool.replicas):
            decoders = new_decoders(pool.block_tokens, config.speculation)
            scheduler = policy(number, pool, decoders, self._explain_prompt, is_ranked=bool(self._rank))
            fleet.replicas.append(
                Replica(number, first_number, pool, clock, scheduler, costs, self._succeed, fleet.prefilling, log)
            )
        self._route = custom(router, fleet) if router else ROUTERS[pool.router](pool, fleet)

    def submit(self, release: Release) -> None:
        self.accept(self.request_for(release))

    def request_for(self, release: Release) -> ServedRequest:
        # The next turn's prompt holds this one and its reply, so its blocks are the ones that both will use.
        index, reply_tokens = self._replies.get(release.index) or (release.index, 0)
        segments = self._segments_of_copy[release.copy]
        request = ServedRequest(release, self._path(segments, index, release.request.input_length))
        if reply_tokens:
            request.shared_length += min(reply_tokens, release.request.output_length)
            request.reply_path = partial(self._path, segments, index, request.shared_length)
        return request

    def accept(self, request: ServedRequest) -> None:
        now_ns, fleet, release = self._clock.now_ns, self._fleet, request.release
        number = self._route(request, now_ns)
        replica = fleet.replicas[number]
        if fleet.role == "prefill":
            release.record.prefill_replica = replica.overall_number
        else:
            release.record.replica = number
        if request.prompt_length + release.request.output_length > self._largest_tokens:
            self._clock.call_at(now_ns, STEP_END, self._refuse, request)
            return
        if self._rank:
            request.rank = self._rank(release, now_ns - fleet.origin_ns)
        fleet.requests[number] += 1
        fleet.prompt_tokens[number] += request.prompt_length
        replica.submit(request, now_ns)

    def abort(self, indexes: Container[int]) -> None:
        for replica in self._fleet.replicas:
            for request in replica.unfinished():
                if request.release.index in indexes:
                    replica.abort(request, self._clock.now_ns, self._cancel)

    def unfinished(self, now_ns: int) -> Iterator[Unfinished]:
        for replica in self._fleet.replicas:
            for request in replica.unfinished():
                record, (tokens, last_token_ns) = request.release.record, replica.progress(request, now_ns)
                times_ns = (record.first_token_perf_ns, last_token_ns) if tokens else (None, None)
                yield Unfinished(record, tokens, *times_ns)

    def sample(self, now_ns: int) -> list[tuple[int, ...]]:
        rows: list[tuple[int, ...]] = []
        for replica, requests in zip(self._fleet.replicas, self._fleet.requests, strict=True):
            if requests:
                replica.catch_up(now_ns)
            cache, waiting = replica.cache, replica.waiting
            number, held = replica.overall_number, self._pool.kv_blocks - cache.free - cache.evictable
            queued = waiting - replica.in_front_end(now_ns)
            rows.append((now_ns, number, requests - waiting, queued, held, cache.evictable, cache.host_used))
        return rows

    def forget(self, copy: int) -> None:
        """Its blocks stay in the caches until they are evicted, as on a real server."""
        self._segments_of_copy.pop(copy, None)
        for forget in self._fleet.on_forget:
            forget(copy)

    def _path(self, segments: dict[int, Segment], index: int, prompt_tokens: int) -> BlockPath:
        """The prompt's whole blocks. One belongs to the segment in which its last token lies."""
        ours, theirs = self._pool.block_tokens, self._prompts.block_tokens
        path = []
        reached = 0
        for number, _, end in self._prompts.path(index):
            end *= theirs
            end = (end if end < prompt_tokens else prompt_tokens) // ours
            if end > reached:
                segment = segments.get(number)
                if segment is None:
                    segment = segments[number] = Segment(reached, reached, {})
                path.append((segment, end))
                reached = end
        return path

    def _explain_prompt(self, number: int, request: ServedRequest, cached: int, stored: int) -> None:
        """Says why each part of the prompt is, or is not, a hit."""
        block_tokens, path, record = self._pool.block_tokens, request.lease.path, request.release.record
        if self._fleet.prefilling:
            self._fleet.refresh_growth(self._clock.now_ns, number)
        seen = 0
        for segment, end in path:
            if segment.seen < end:
                seen = segment.seen
                break
            seen = end
        if seen * block_tokens >= request.prompt_length:  # The last token is always computed.
            seen = (request.prompt_length - 1) // block_tokens
        anywhere = stored
        if seen > stored:
            anywhere = self._fleet.deepest_elsewhere(number, path, stored, seen, self._clock.now_ns)
        record.usage_cached_tokens = stored * block_tokens
        record.device_hit_tokens = cached * block_tokens
        record.host_hit_tokens = (stored - cached) * block_tokens
        record.other_replica_tokens = (anywhere - stored) * block_tokens
        record.evicted_tokens = (seen - anywhere) * block_tokens
        record.unseen_tokens = request.prompt_length - seen * block_tokens

    def _unload(self, number: int, request: ServedRequest) -> None:
        self._fleet.requests[number] -= 1
        self._fleet.prompt_tokens[number] -= request.prompt_length
        if request.booking:
            request.booking.end()

    def _succeed(self, number: int, request: ServedRequest, now_ns: int) -> None:
        self._fleet.replicas[number].scheduler.release(request)
        self._unload(number, request)
        record = request.release.record
        succeed(record, request.release.request, now_ns)
        record.end_perf_ns, record.preemptions = now_ns, request.preemptions
        record.queued_ns, record.requeued_ns = request.queued_ns, request.requeued_ns
        self._finish(record)

    def _cancel(self, number: int, request: ServedRequest, now_ns: int) -> None:
        self._unload(number, request)
        request.release.record.end_perf_ns = now_ns
        self._finish(request.release.record)

    def _refuse(self, request: ServedRequest) -> None:
        if request.booking:
            request.booking.end()
        record, tokens = request.release.record, total_tokens(request.release.request)
        limit = "context" if any(tokens > pool.context_tokens for pool in self._config.pools) else "KV pool"
        record.status, record.end_perf_ns = "error", self._clock.now_ns
        record.error = f"needs {tokens} tokens, which is more than the server's {limit} holds"
        self._finish(record)
