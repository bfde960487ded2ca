"""From a model, a GPU and a layout to a server."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, get_args

import attrs
from msgspec.structs import replace

from dagreplay.hardware.catalogue import find_gpu, find_model
from dagreplay.hardware.corrections import Corrections, Subject, family_name, shipped_corrections
from dagreplay.hardware.engines import engine_defaults
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.options import Hardware
from dagreplay.hardware.profiles import Profile, Unfit, profile
from dagreplay.hardware.sampling import step_of
from graphcore.errors import InputError
from graphcore.wording import option
from sim.config import Basis, Batching, Deployment, EngineName, Fitted, KvPrecision, Precision, Transfer

MEASURED_RANGE = Fitted(batch=(1, 512), prompt_tokens=(0, 8192), context_tokens=(0, 9216))
"""What the public measurements cover."""
_GROUP_GPUS = (1, 2, 4, 8, 16, 32)
_MOST_TP, _MACHINE_GPUS = 16, 8
_AMPLE_KV_TOKENS = 131_072
_LAYOUTS_OFFERED, _CHOICES_OFFERED = 3, 5


def estimate_server(
    hardware: Hardware, layout: Layout | None = None, *, corrections: Corrections | None = None
) -> Batching:
    """One copy of the model, on `total_gpus`. Its `basis` has the error to expect."""
    corrections = corrections or shipped_corrections()
    layout = layout or _smallest(hardware)
    subject, model = subject_of(hardware, layout), find_model(hardware.model)
    found = profile(subject)
    if isinstance(found, Unfit):
        raise InputError(_refusal(hardware, subject, found))
    gpu = find_gpu(hardware.gpu)
    defaults = engine_defaults(hardware.engine, gpu, layout.dp)
    return replace(
        defaults,
        replicas=layout.dp,
        kv_blocks=found.kv_tokens // defaults.block_tokens - (hardware.engine == "vllm"),  # vLLM keeps one back.
        max_batched_tokens=found.max_batched_tokens,
        context_tokens=model.facts.context_tokens,
        kv_bytes_per_token=found.kv_bytes_per_token,
        host_gb_per_s=defaults.host_gb_per_s * layout.tp,
        step=step_of(corrections.corrected(subject, found.costs)),
        transfer=Transfer(gb_per_s=gpu.network_gb_per_s * layout.tp),
        fitted=MEASURED_RANGE,
        deployment=Deployment(
            model=model.name,
            gpu=subject.gpu,
            engine=subject.engine,
            precision=subject.precision,
            kv_precision=subject.kv_precision,
            gpus=layout.tp,
            ep=layout.ep,
            dp=layout.dp,
            memory_fraction=found.memory_fraction,
        ),
        basis=corrections.basis(subject, kernels_measured=found.kernels_measured),
    )


def pooled_server(prefill: Batching, decode: Batching) -> Batching:
    """Two estimates as separate pools, each with its own `replicas`. KV moves at the speed of the slower end."""
    known = (shipped_corrections().pooled_errors, prefill.basis, decode.basis)
    errors = {
        key: max(getattr(basis, key) or 0 for basis in known) for key in ("tpot_error", "tpot_error_p90", "ttft_error")
    }
    return replace(
        decode.with_prefill(prefill),
        transfer=min(prefill.transfer, decode.transfer, key=lambda link: link.gb_per_s),
        basis=Basis(source=f"{decode.basis.source}, and run as separate pools", **errors),
    )


def feasible_layouts(hardware: Hardware, most_gpus: int = max(_GROUP_GPUS)) -> list[Layout]:
    """Those that engines offer and the model fits, smallest first. Each is worked out once in a process."""
    return [layout for layout, _ in _feasible(hardware, most_gpus)]


def subject_of(hardware: Hardware, layout: Layout) -> Subject:
    model, gpu = find_model(hardware.model), find_gpu(hardware.gpu).name
    precision = hardware.precision or model.precision
    # NVIDIA's fp4 checkpoints ask for an 8-bit cache.
    is_nvfp4 = precision == "fp4" and not model.facts.has_mxfp4_experts
    engines_choice: KvPrecision = "fp8" if is_nvfp4 or model.facts.has_fp8_kv else "bf16"
    as_measured = shipped_corrections().kv_precisions.get(family_name(model.twin, gpu, hardware.engine, precision))
    kv_precision = hardware.kv_precision or as_measured or engines_choice
    return Subject(model.twin, model.facts.experts > 0, gpu, hardware.engine, precision, kv_precision, layout)


def _feasible(hardware: Hardware, most_gpus: int = max(_GROUP_GPUS)) -> Iterator[tuple[Layout, Profile]]:
    """Tensor parallelism crosses machines only if the model fits no other way, since their network is slow."""
    linked_gpus, fits_linked = find_gpu(hardware.gpu).linked_gpus, False
    for gpus in (gpus for gpus in _GROUP_GPUS if gpus <= most_gpus):
        in_tensor_parallel = gpus <= _MOST_TP and (gpus <= min(_MACHINE_GPUS, linked_gpus) or not fits_linked)
        layouts = [Layout(gpus), Layout(gpus, gpus)] * in_tensor_parallel + [Layout(1, gpus, gpus)]
        for layout in dict.fromkeys(layouts):
            if isinstance(found := profile(subject_of(hardware, layout)), Profile):
                fits_linked |= layout.dp == 1 and gpus <= linked_gpus
                yield layout, found


def _smallest(hardware: Hardware) -> Layout:
    """With room for a long request, if any has. If nothing fits, a whole machine, whose refusal says why."""
    wanted_tokens = min(_AMPLE_KV_TOKENS, find_model(hardware.model).facts.context_tokens)
    ample = (layout for layout, found in _feasible(hardware) if found.kv_tokens >= wanted_tokens)
    return next(ample, None) or next(iter(feasible_layouts(hardware)), Layout(_MACHINE_GPUS))


def _refusal(hardware: Hardware, subject: Subject, unfit: Unfit) -> str:
    choices = "; ".join(islice(_nearest_choices(hardware, subject), _CHOICES_OFFERED))
    return (
        f"{hardware.model} in {subject.precision} cannot be estimated on {subject.gpu} with {subject.engine} at "
        f"{subject.layout}: {unfit.cause}. "
        + (f"The nearest that work: {choices}." if choices else "Nothing near it works either.")
    )


def _nearest_choices(hardware: Hardware, subject: Subject) -> Iterator[str]:
    """Each differs from what was asked in one thing."""
    asked = subject.layout

    def distance(layout: Layout) -> tuple[bool, float]:
        return layout.dp != asked.dp, max(layout.gpus / asked.gpus, asked.gpus / layout.gpus)

    layouts = sorted(feasible_layouts(hardware), key=distance)[:_LAYOUTS_OFFERED]
    yield from (layout.as_options() for layout in layouts)
    lower: dict[Precision, Precision] = {"bf16": "fp8", "fp8": "fp4"}
    changes: list[tuple[str, Any]] = [("precision", lower.get(subject.precision, "fp8"))]
    if not layouts:
        changes += [
            ("kv_precision", "fp8"),
            ("precision", "bf16"),
            *(("engine", name) for name in get_args(EngineName)),
        ]
    changes += [("gpu", name) for name in ("h200", "b200", "b300")]
    for key, value in changes:
        if isinstance(profile(subject_of(attrs.evolve(hardware, **{key: value}), asked)), Profile):
            yield option(key, value)
