"""Separate pools for prefill and decode, as vLLM runs them: the decode replica pulls each prompt's KV.

prefill router -> queue -> prefill -> decode router -> queue -> transfer -> decode
                           |------ blocks held on the prefill replica ----|
"""

from collections.abc import Callable, Container, Iterator
from itertools import chain
from math import ceil

from graphcore.engine import Release
from graphcore.units import ms_to_ns
from sim.batching.cluster import Cluster
from sim.batching.replica import Replica
from sim.batching.request import ServedRequest
from sim.clock import Clock
from sim.config import Batching
from sim.server import Finish, Functions, Prompts, RepeatedReplies, Unfinished


class SeparatePools:
    def __init__(
        self,
        config: Batching,
        prompts: Prompts,
        replies: RepeatedReplies,
        clock: Clock,
        finish: Finish,
        functions: Functions,
    ) -> None:
        self._decode = Cluster(config, prompts, replies, clock, finish, functions, role="decode")
        # No reply is ever on a prefill replica, so the next turn computes it there.
        self._prefill = _PrefillPool(config, prompts, {}, clock, finish, functions, role="prefill")
        self._prefill.hand_over = self._hand_over
        self._links = _Links(config)

    def submit(self, release: Release) -> None:
        self._prefill.submit(release)

    def abort(self, indexes: Container[int]) -> None:
        self._prefill.abort(indexes)
        self._decode.abort(indexes)

    def unfinished(self, now_ns: int) -> Iterator[Unfinished]:
        return chain(self._decode.unfinished(now_ns), self._prefill.unfinished(now_ns))

    def sample(self, now_ns: int) -> list[tuple[int, ...]]:
        return self._decode.sample(now_ns) + self._prefill.sample(now_ns)

    def forget(self, copy: int) -> None:
        self._prefill.forget(copy)
        self._decode.forget(copy)

    def _hand_over(self, sender: Replica, prompt: ServedRequest) -> None:
        request = self._decode.request_for(prompt.release)
        request.queued_ns, request.source = prompt.queued_ns, _ComputedPrompt(self._links, sender, prompt)
        self._decode.accept(request)


class _PrefillPool(Cluster):
    hand_over: Callable[[Replica, ServedRequest], None]

    def request_for(self, release: Release) -> ServedRequest:
        request = super().request_for(release)
        request.final_length = request.prompt_length
        return request

    def _succeed(self, number: int, request: ServedRequest, now_ns: int) -> None:
        self._unload(number, request)
        self.hand_over(self._fleet.replicas[number], request)


class _Links:
    """Each replica has one link, which carries its transfers in turn. A transfer needs the link at both ends."""

    def __init__(self, config: Batching) -> None:
        self.block_tokens = config.block_tokens
        # A gigabyte a second is a byte a nanosecond.
        self._block_ns = config.block_tokens * config.kv_bytes_per_token / config.transfer.gb_per_s
        self._latency_ns = ms_to_ns(config.transfer.latency_ms)
        self._free_ns = [0] * config.total_replicas

    def send(self, sender: int, receiver: int, blocks: int, now_ns: int) -> int:
        """Returns when the blocks will have arrived."""
        free_ns, took_ns = self._free_ns, ceil(blocks * self._block_ns)
        for end in (sender, receiver):
            free_ns[end] = max(now_ns, free_ns[end]) + took_ns
        return max(free_ns[sender], free_ns[receiver]) + self._latency_ns


class _ComputedPrompt:
    def __init__(self, links: _Links, sender: Replica, prompt: ServedRequest) -> None:
        self._links, self._sender, self._prompt = links, sender, prompt

    def fetch(self, receiver: int, blocks: int, now_ns: int) -> int:
        arrived_ns = self._links.send(self._sender.overall_number, receiver, blocks, now_ns)
        record = self._prompt.release.record
        record.transfer_ns, record.transferred_tokens = arrived_ns - now_ns, blocks * self._links.block_tokens
        self.release_at(arrived_ns)
        return arrived_ns

    def release_at(self, at_ns: int) -> None:
        self._sender.release_at(at_ns, self._prompt)
