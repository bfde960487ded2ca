"""The batching model as the driver sees it: routes each request, and fills in its record."""

from collections.abc import Iterator
from functools import partial

from graphcore.engine import Release
from graphcore.record import Record
from sim.batching.cache import BlockPath, Segment
from sim.batching.costs import StepCosts
from sim.batching.fleet import Fleet
from sim.batching.policies import POLICIES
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
    ) -> None:
        self._config, self._prompts, self._replies, self._clock, self._finish = config, prompts, replies, clock, finish
        self._largest_tokens = config.largest_request_tokens
        self._segments: dict[int, Segment] = {}
        self._fleet = fleet = Fleet(config.replicas, config.block_tokens, clock.now_ns)
        router, order = functions.get("router"), functions.get("queue")
        self._rank = custom_ranker(order) if order else RANKERS[config.queue]
        costs = StepCosts(config.step)
        for number in range(config.replicas):
            scheduler = POLICIES[config.scheduler](number, config, self._explain_prompt, is_ranked=bool(self._rank))
            fleet.replicas.append(
                Replica(number, config, clock, scheduler, costs, self._succeed, fleet.prefilling, log)
            )
        self._route = custom(router, fleet) if router else ROUTERS[config.router](config, fleet)

    def submit(self, release: Release) -> None:
        now_ns, fleet, prompt = self._clock.now_ns, self._fleet, release.request.input_length
        # The next turn's prompt holds this one and its reply, so its blocks are the ones that both will use.
        index, reply_tokens = self._replies.get(release.index) or (release.index, 0)
        request = ServedRequest(release, self._path(index, prompt))
        if reply_tokens:
            request.shared_length += reply_tokens
            request.reply_path = partial(self._path, index, request.shared_length)
        number = release.record.replica = self._route(request, now_ns)
        if request.final_length > self._largest_tokens:
            self._clock.call_at(now_ns, STEP_END, self._refuse, request)
        else:
            if self._rank:
                request.rank = self._rank(release, now_ns - fleet.origin_ns)
            fleet.requests[number] += 1
            fleet.prompt_tokens[number] += prompt
            fleet.replicas[number].submit(request, now_ns)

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

    def _explain_prompt(self, number: int, request: ServedRequest, cached: int, stored: int) -> None:
        """Says why each part of the prompt is, or is not, a hit."""
        block_tokens, path, record = self._config.block_tokens, request.lease.path, request.release.record
        if self._fleet.prefilling:
            self._fleet.refresh_growth(self._clock.now_ns, number)
        seen = 0
        for segment, end in path:
            if segment.seen < end:
                seen = segment.seen
                break
            seen = end
        seen = min(seen, (request.prompt_length - 1) // block_tokens)
        anywhere = stored
        if seen > stored:
            anywhere = self._fleet.deepest_elsewhere(number, path, stored, seen, self._clock.now_ns)
        record.usage_cached_tokens = stored * block_tokens
        record.device_hit_tokens = cached * block_tokens
        record.host_hit_tokens = (stored - cached) * block_tokens
        record.other_replica_tokens = (anywhere - stored) * block_tokens
        record.evicted_tokens = (seen - anywhere) * block_tokens
        record.unseen_tokens = request.prompt_length - seen * block_tokens

    def _succeed(self, number: int, request: ServedRequest, now_ns: int) -> None:
        self._fleet.requests[number] -= 1
        self._fleet.prompt_tokens[number] -= request.prompt_length
        record = request.release.record
        succeed(record, request.release.request, now_ns)
        record.end_perf_ns, record.preemptions = now_ns, request.preemptions
        record.queued_ns, record.requeued_ns = request.queued_ns, request.requeued_ns
        self._finish(record)

    def _refuse(self, request: ServedRequest) -> None:
        record: Record = request.release.record
        limit = "context" if request.final_length > self._config.context_tokens else "KV pool"
        record.status, record.end_perf_ns = "error", self._clock.now_ns
        record.error = f"needs {request.final_length} tokens, which is more than the server's {limit} holds"
        self._finish(record)
