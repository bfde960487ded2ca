"""One measurement, as each load generator would write it."""

import heapq
import json
import random
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple


class Timed(NamedTuple):
    start_s: float
    ttft_s: float
    end_s: float
    prompt: int
    output: int
    error: str | None = None

    @property
    def token_times_s(self):
        first_s = self.start_s + self.ttft_s
        return [first_s + n * (self.end_s - first_s) / max(1, self.output - 1) for n in range(self.output)]


def closed_loop(clients, count, latency_s=1.0, overhead_s=0.002, ramp_s=0.0, spread=0.3):
    chance, free_at_s, requests = random.Random(1), [100 + ramp_s * n / clients for n in range(clients)], []
    for _ in range(count):
        start_s, took_s = free_at_s[0], latency_s * chance.uniform(1 - spread, 1 + spread)
        heapq.heapreplace(free_at_s, start_s + took_s + overhead_s * chance.uniform(0.5, 1.5))
        requests.append(Timed(start_s, took_s / 10, start_s + took_s, 100, 10))
    return requests


def open_loop(rate_per_s, count, latency_s=1.0, *, even=False, growth=0.0, spread=0.3):
    """With `growth`, the server falls behind."""
    chance, start_s, requests = random.Random(1), 100.0, []
    for _ in range(count):
        start_s += 1 / rate_per_s if even else chance.expovariate(rate_per_s)
        took_s = latency_s * chance.uniform(1 - spread, 1 + spread) + growth * (start_s - 100)
        requests.append(Timed(start_s, took_s / 10, start_s + took_s, 100, 10))
    return requests


def table(requests):
    rows = (f"{r.start_s},{r.end_s},{r.ttft_s},{r.prompt},{r.output}\n" for r in requests)
    return "start_s,end_s,ttft_s,input_tokens,output_tokens\n" + "".join(rows)


def vllm_bench(requests, **fields):
    def gaps_s(request):
        times_s = request.token_times_s
        return [later - earlier for earlier, later in pairwise(times_s)]

    lists = {
        "input_lens": [r.prompt for r in requests],
        "output_lens": [r.output for r in requests],
        "ttfts": [r.ttft_s for r in requests],
        "itls": list(map(gaps_s, requests)),
        "start_times": [r.start_s for r in requests],
        "generated_texts": ['To "Infinity": NaN \ud83d'] * len(requests),
        "errors": [r.error or "" for r in requests],
    }
    load = {"model_id": "/home/ottoline/m", "request_rate": 5.0, "burstiness": 1.0, "max_concurrency": None}
    return json.dumps({"backend": "vllm", **load, "total_input_tokens": 1, **lists, **fields})


def aiperf_row(request, metrics=(), **metadata):
    values = {
        "time_to_first_token": 1000 * request.ttft_s,
        "request_latency": 1000 * (request.end_s - request.start_s),
        "input_sequence_length": request.prompt,
        "output_sequence_length": request.output,
        **dict(metrics),
    }
    times = {"request_start_ns": round(request.start_s * 1e9), "request_end_ns": round(request.end_s * 1e9)}
    measured = {} if request.error else {name: {"value": value, "unit": ""} for name, value in values.items()}
    error = {"error": {"code": 500, "message": request.error}} if request.error else {}
    return json.dumps({"metadata": times | metadata, "metrics": measured, **error}) + "\n"


def aiperf(requests):
    return "".join(map(aiperf_row, requests))


def inference_perf(requests, *, older=False):
    def row(r):
        response = {"output_tokens": r.output, "output_token_times": r.token_times_s}
        info = {"request_metrics": {"text": {"input_tokens": r.prompt}}, "response_metrics": response}
        return {
            "error": r.error and {"error_type": "HTTP Error 500", "error_msg": r.error},
            "start_time": r.start_s,
            "end_time": r.end_s,
            "info": {"input_tokens": r.prompt, **response} if older else info,
        }

    return json.dumps(list(map(row, requests)), indent=2)


def guidellm_benchmark(requests, strategy="poisson", incomplete=(), total=0, *, older=False):
    def row(r):
        times = r.start_s, r.end_s, r.start_s + r.ttft_s, r.end_s
        lengths = {"prompt_tokens": r.prompt, "output_tokens": r.output}
        if older:
            names = "start_time", "end_time", "first_token_time", "last_token_time"
            return {**lengths, **dict(zip(names, times, strict=True)), "error": r.error}
        names = "request_start", "request_end", "first_token_iteration", "last_token_iteration"
        return {**lengths, "info": {"timings": dict(zip(names, times, strict=True)), "error": r.error}}

    fates = {
        "successful": [row(r) for r in requests if not r.error],
        "errored": [row(r) for r in requests if r.error],
        "incomplete": list(map(row, incomplete)),
    }
    config, totals = {"strategy": {"type_": strategy}}, {"request_totals": {"successful": total}}
    return {"requests": fates, **({"args": config, **totals} if older else {"config": config, "metrics": totals})}


def guidellm(*benchmarks):
    return json.dumps({"metadata": {"version": 1}, "benchmarks": benchmarks})


WRITERS = {
    "request table": table,
    "vllm bench serve": vllm_bench,
    "AIPerf": aiperf,
    "inference-perf": inference_perf,
    "inference-perf, older": lambda requests: inference_perf(requests, older=True),
    "guidellm": lambda requests: guidellm(guidellm_benchmark(requests)),
    "guidellm, older": lambda requests: guidellm(guidellm_benchmark(requests, older=True)),
}


def saved(text, name="results"):
    Path(name).write_text(text)
    return name
