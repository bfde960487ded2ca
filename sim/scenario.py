"""A server file, plus any Python that stands in for part of it, and the model that they describe."""

import attrs

from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.oversize import find_oversize
from graphcore.wording import counted
from sim.batching.arrival import priorities
from sim.batching.cluster import Cluster
from sim.batching.pools import SeparatePools
from sim.batching.replica import StretchLog
from sim.clock import Clock
from sim.config import Batching, Fixed, Pool, Random, Recorded, ServerConfig, Step
from sim.latency import LatencyModel, LatencyServer, custom_timer, fixed_timer, random_timer, recorded_timer
from sim.server import Finish, Functions, Prompts, RepeatedReplies, ServerModel


@attrs.frozen
class Scenario:
    config: ServerConfig
    functions: Functions = attrs.Factory(dict)
    latency: LatencyModel | None = None
    log: StretchLog | None = None

    @property
    def is_stateless(self) -> bool:
        """Whether a request's times depend on nothing but that request."""
        return not (self.latency or isinstance(self.config, Batching))

    def start(self, prompts: Prompts, replies: RepeatedReplies, clock: Clock, finish: Finish) -> ServerModel:
        match self.config:
            case _ if self.latency:
                return LatencyServer(custom_timer(self.latency), clock, finish)
            case Batching(prefill=Pool()):
                return SeparatePools(self.config, prompts, replies, clock, finish, self.functions)
            case Batching():
                return Cluster(self.config, prompts, replies, clock, finish, self.functions, self.log)
            case Fixed():
                return LatencyServer(fixed_timer(self.config), clock, finish)
            case Random():
                return LatencyServer(random_timer(self.config), clock, finish)
            case Recorded():
                return LatencyServer(recorded_timer(self.config), clock, finish)

    def check(self, graph: Graph) -> list[str]:
        """Refuses a graph that the model cannot run, and warns of requests that it will fail."""
        config, warnings = self.config, []
        if isinstance(config, Recorded) and config.stand_in_ms is None:
            if lacking := [request.id for request in graph.requests if request.recorded_ns is None]:
                raise InputError(
                    f"There is no recorded duration for {counted(len(lacking), 'request')}, first {lacking[0]!r}. "
                    "Give the recorded model a stand_in_ms, or use another model."
                )
        elif isinstance(config, Batching):
            if config.step == Step():
                warnings.append("Every [step] time is 0, so this server answers at once. Set them, or use a preset.")
            by_priority = any(pool.queue == "priority" for pool in config.pools)
            if by_priority and not any(any(priorities(request)) for request in graph.requests):
                warnings.append("No request of this trace has a priority, so the queue is first come, first served.")
            if config.speculation.draft_tokens and not config.speculation.acceptance_rate:
                warnings.append("speculation.acceptance_rate is 0, so every draft is wasted. Set it as measured.")
            limit = config.largest_request_tokens
            if oversize := find_oversize(graph, limit):
                key = " and ".join(key for key, tokens in config.request_limits.items() if tokens == limit)
                warnings.append(f"{oversize} Or raise {key} with --set. As it is, those will fail.")
        return warnings
