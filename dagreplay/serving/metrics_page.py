"""/metrics, under vLLM's names, so that whatever reads a real server reads this one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from graphcore.record import Record
from sim.config import Batching
from sim.server import ReplicaSample


class MetricsPage:
    def __init__(self, config: Batching | None) -> None:
        self._pools = [pool for pool in (config.pools if config else ()) for _ in range(pool.replicas)]
        self._config = config
        self._prompt_tokens, self._hit_tokens, self._preemptions = Counter[int](), Counter[int](), Counter[int]()

    def count(self, record: Record) -> None:
        """Takes a request that has ended."""
        if record.replica is not None and record.usage_cached_tokens is not None:
            self._prompt_tokens[record.replica] += record.input_length or 0
            self._hit_tokens[record.replica] += record.usage_cached_tokens
            self._preemptions[record.replica] += record.preemptions or 0

    def text(self, samples: Sequence[ReplicaSample], in_progress: int) -> str:
        if self._config is None:  # The other models have no queue and no cache.
            return "".join(
                [*_series("num_requests_running", {0: in_progress}), *_series("num_requests_waiting", {0: 0})]
            )
        series: dict[str, Mapping[int, float]] = {
            "num_requests_running": {s.replica: s.running for s in samples},
            "num_requests_waiting": {s.replica: s.waiting for s in samples},
            "kv_cache_usage_perc": {s.replica: s.held_blocks / self._pools[s.replica].kv_blocks for s in samples},
            "prefix_cache_queries_total": {s.replica: self._prompt_tokens[s.replica] for s in samples},
            "prefix_cache_hits_total": {s.replica: self._hit_tokens[s.replica] for s in samples},
            "num_preemptions_total": {s.replica: self._preemptions[s.replica] for s in samples},
        }
        lines = [line for name, values in series.items() for line in _series(name, values)]
        return "".join([*lines, *_cache_config(self._config)])


def _series(name: str, by_engine: Mapping[int, float]) -> Iterator[str]:
    yield f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for engine, value in by_engine.items():
        yield f'vllm:{name}{{engine="{engine}"}} {value}\n'


def _cache_config(config: Batching) -> Iterator[str]:
    yield "# TYPE vllm:cache_config_info gauge\n"
    for replica in range(config.replicas):
        # vLLM counts the one block that it keeps back.
        labels = f'block_size="{config.block_tokens}",engine="{replica}",num_gpu_blocks="{config.kv_blocks + 1}"'
        yield f"vllm:cache_config_info{{{labels}}} 1\n"
