"""The table of tools, and how a file's content tells them apart."""

import re
from collections.abc import Callable

import attrs

from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.tool_results import aiperf, guidellm, inference_perf, vllm_bench
from dagreplay.traces.formats.tool_results.benchmark import Benchmark
from dagreplay.traces.reading import Reading


@attrs.frozen
class Tool:
    name: str
    keys: tuple[str, ...]
    """A pattern for each key that the first JSON value of its file has. That value need not be valid JSON."""
    read: Callable[[TraceFile, Reading], list[Benchmark]]
    has_one_clock: bool = True
    """Whether a file's benchmarks ran one after another, so that they can be taken as one run."""


TOOLS = (
    Tool("guidellm", ("benchmarks",), guidellm.read),
    Tool("AIPerf", ("metadata", "request_start_ns"), aiperf.read),
    Tool("vllm bench serve", ("ttfts|mean_ttft_ms|total_input_tokens",), vllm_bench.read, has_one_clock=False),
    Tool("inference-perf", ("start_time", "end_time", "info|request|response"), inference_perf.read),
)


def tool_of(first_value: str) -> Tool | None:
    return next((tool for tool in TOOLS if all(re.search(rf'"(?:{key})"\s*:', first_value) for key in tool.keys)), None)
