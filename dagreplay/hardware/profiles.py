"""What the library says of one layout: whether it fits, its memory, and its step costs before any correction."""

from collections.abc import Iterator
from functools import cache
from itertools import product

import attrs

from dagreplay.hardware.catalogue import find_gpu
from dagreplay.hardware.corrections import Subject
from dagreplay.hardware.engines import default_memory_fraction, engine_defaults, kv_tokens
from dagreplay.hardware.library import GpuFacts, Kernels, Modes, UnsupportedError, model_facts
from dagreplay.hardware.sampling import Floats, sampled_costs

_LEAST_KV_TOKENS = 16_384
_SQUEEZES = ((0.9, 8192), (0.95, 8192), (0.95, 4096), (0.98, 4096))
"""What to try if the engine's defaults leave no room: the share of memory to use, and the most tokens in a step."""


@attrs.frozen
class Profile:
    kv_tokens: int
    kv_bytes_per_token: int
    """Over all the GPUs of a replica."""
    memory_fraction: float
    max_batched_tokens: int
    costs: Floats = attrs.field(eq=False)
    kernels_measured: bool


@attrs.frozen
class Unfit:
    cause: str


@cache
def profile(subject: Subject) -> Profile | Unfit:
    """In the first number formats for which the library measured every kernel, or else the first that it can time."""
    gpu = find_gpu(subject.gpu)
    if cause := _impossible(subject, gpu):
        return Unfit(cause)
    found: list[Profile] = []
    causes = []
    for modes in _modes_to_try(subject, gpu):
        try:
            result = _profile(subject, gpu, modes)
        except UnsupportedError as error:
            causes.append(f"the kernel library cannot time it ({error})")
            continue
        if isinstance(result, Unfit):
            return found[0] if found else result
        if result.kernels_measured:
            return result
        found.append(result)
    return found[0] if found else Unfit(causes[0])


def _impossible(subject: Subject, gpu: GpuFacts) -> str | None:
    layout, facts = subject.layout, model_facts(subject.model)
    if subject.precision == "fp8" and not gpu.has_fp8:
        return f"the {subject.gpu} has no fp8 arithmetic"
    if not facts.experts and max(layout.ep, layout.dp) > 1:
        return "the model has no experts to spread"
    if facts.heads % layout.tp:
        return f"its {facts.heads} attention heads cannot be split {layout.tp} ways"
    if layout.gpus % layout.ep or layout.ep > (facts.experts or 1):
        return f"its {facts.experts} experts cannot be dealt into {layout.ep} parts over {layout.gpus} GPUs"
    if subject.engine == "vllm" and layout.ep not in (1, layout.gpus):
        return "vLLM deals the experts over all of the GPUs or not at all"
    return None


def _modes_to_try(subject: Subject, gpu: GpuFacts) -> Iterator[Modes]:
    """A precision has several kernels, and the library has timed different ones for each engine and GPU."""
    facts = model_facts(subject.model)
    if subject.precision == "bf16":
        pairs = [("bfloat16", "bfloat16")]
    elif subject.precision == "fp8":
        # The dense block-scaled kernels come last: for vLLM their times are several times a real server's.
        pairs = list(product(("fp8", "fp8_block"), ("fp8_block", "fp8") if facts.experts else ["fp8"]))
    elif subject.precision == "int4":
        pairs = [("bfloat16" if facts.experts else "int4_wo", "int4_wo")]
    elif facts.has_mxfp4_experts:
        native = ("w4a8_mxfp4_mxfp8", "w4a8_mxfp4_mxfp8_trtllm") if gpu.has_fp4 else ()
        pairs = list(product(("fp8", "fp8_block") if facts.has_fp8_dense else ["bfloat16"], (*native, "w4a16_mxfp4")))
    else:
        mode = "nvfp4" if gpu.has_fp4 else "nvfp4_wo"
        pairs = list(product((mode, "bfloat16") if facts.experts else [mode], [mode]))
    attention = ("fp8", "bfloat16") if subject.kv_precision == "fp8" and gpu.has_fp8 else ("bfloat16",)
    return (Modes(*pair, name) for pair, name in product(pairs, attention))


def _profile(subject: Subject, gpu: GpuFacts, modes: Modes) -> Profile | Unfit:
    engine, layout = subject.engine, subject.layout
    kernels = Kernels(subject.model, gpu.system, engine, modes, subject.kv_precision, **attrs.asdict(layout))
    fraction = default_memory_fraction(engine, gpu, layout)
    step_tokens = engine_defaults(engine, gpu, layout.dp).max_batched_tokens
    for least_fraction, most_step_tokens in ((fraction, step_tokens), *_SQUEEZES):
        fraction, step_tokens = max(fraction, least_fraction), min(step_tokens, most_step_tokens)
        memory = kernels.memory(step_tokens)
        if (tokens := kv_tokens(engine, gpu, memory, fraction)) >= _LEAST_KV_TOKENS:
            costs = sampled_costs(kernels, tokens, model_facts(subject.model).context_tokens)
            token_bytes = memory.kv_bytes_per_token * layout.tp
            return Profile(tokens, token_bytes, fraction, step_tokens, costs, kernels.measured)
    return Unfit(
        f"each GPU has {gpu.memory_bytes / 1e9:,.0f} GB, and needs {memory.weight_bytes / 1e9:,.0f} GB for weights "
        f"and {memory.working_bytes / 1e9:,.0f} GB to work in, which leaves no room for a KV cache"
    )
