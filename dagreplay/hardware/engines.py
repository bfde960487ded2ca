"""What each engine does when it is started with no flags."""

from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.library import GpuFacts, Memory
from sim.config import Batching, EngineName

_FRONTEND_MS, _FRONTEND_TOKEN_MS = 5, 0.003
_MIB, _GIB = 2**20, 2**30


def engine_defaults(engine: EngineName, gpu: GpuFacts, dp: int) -> Batching:
    """All three plan a step while the one before it runs."""
    memory_gib = gpu.memory_bytes / _GIB
    large_step_tokens = 8192 if memory_gib < 160 else 16_384
    if engine == "vllm":
        is_large = memory_gib >= 70 and gpu.name != "a100"
        block_tokens, step_tokens, sequences = (16, large_step_tokens, 1024) if is_large else (16, 2048, 256)
    elif engine == "sglang":
        all_ranks_tokens = 4096 if memory_gib < 60 else large_step_tokens
        block_tokens, step_tokens, sequences = 1, max(1, all_ranks_tokens // dp), max(1, 4096 // dp)
    else:
        block_tokens, step_tokens, sequences = 32, 8192, 2048
    return Batching(
        block_tokens=block_tokens,
        max_batched_tokens=step_tokens,
        max_sequences=sequences,
        scheduler="prefill-first" if engine == "sglang" else "decode-first",
        async_scheduling=True,
        frontend_ms=_FRONTEND_MS,
        frontend_token_ms=_FRONTEND_TOKEN_MS,
    )


def default_memory_fraction(engine: EngineName, gpu: GpuFacts, layout: Layout) -> float:
    if engine != "sglang":
        return 0.92 if engine == "vllm" else 0.9
    # SGLang sets memory aside for a step's activations, for CUDA graphs and for each GPU that it talks to.
    # Its rule would leave a group of several machines no cache, so those get what one machine would.
    gpus, dp = min(8, layout.gpus), min(8, layout.dp)
    graph_batch = 160 if gpu.memory_bytes < 60 * _GIB else 512
    graphs_mib = graph_batch * (2 + 4.5 * dp * (dp > 1))
    reserved_mib = 512 + 1.5 * engine_defaults(engine, gpu, 1).max_batched_tokens + graphs_mib + 128 * gpus
    return round(1 - reserved_mib * _MIB / gpu.memory_bytes, 2)


def kv_tokens(engine: EngineName, gpu: GpuFacts, memory: Memory, fraction: float) -> int:
    """Each engine means something else by its fraction. It is 0 if the weights leave no room to work in."""
    free_bytes = gpu.memory_bytes - memory.weight_bytes - memory.working_bytes
    kv_bytes = {
        "vllm": free_bytes - (1 - fraction) * gpu.memory_bytes,
        "sglang": fraction * gpu.memory_bytes - memory.weight_bytes,
        "trtllm": fraction * free_bytes,
    }[engine]
    return int(kv_bytes // memory.kv_bytes_per_token) if 0 < kv_bytes <= free_bytes else 0
