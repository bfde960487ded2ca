"""From the names that people use to the library's models and GPUs."""

import os
import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path

import attrs

from dagreplay.hardware.library import GpuFacts, ModelFacts, UnsupportedError, bundled_models, gpu_facts, model_facts
from graphcore.errors import InputError
from graphcore.wording import option
from sim.config import Precision

GPU_SYSTEMS = {
    "a100": "a100_sxm",
    "l40s": "l40s",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "rtx-pro-6000": "rtx_pro_6000_server",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "gb300": "gb300",
}
_SAME_SHAPE = {
    "llama-3.3-70b": "llama-3.1-70b",
    "deepseek-v3.1": "deepseek-v3",
    "kimi-k2.6": "kimi-k2.5",
    "kimi-k2.7-code": "kimi-k2.5",
    "kimi-k2-thinking": "kimi-k2.5",
}
_PRECISION_WORDS: dict[str, Precision] = {"bf16": "bf16", "fp8": "fp8", "fp4": "fp4", "nvfp4": "fp4", "int4": "int4"}
_TUNING_WORDS = re.compile(r"meta|nvidia|instruct|thinking|chat|base|it|\d{4}")


@attrs.frozen
class Model:
    name: str
    """As the user gave it, or the id that it is short for."""
    facts: ModelFacts
    precision: Precision
    """That of the named checkpoint."""
    twin: str
    """The model whose kernels and corrections it uses: the plainest bundled one of its shape, or itself."""
    is_stand_in: bool = False
    """The facts are those of a bundled relative with a like name."""


def find_gpu(name: str) -> GpuFacts:
    wanted = re.sub("nvidia|[^a-z0-9]", "", str(name).lower())
    for usual, system in GPU_SYSTEMS.items():
        if wanted in (usual.replace("-", ""), system.replace("_", "")):
            return gpu_facts(usual, system)
    near = get_close_matches(wanted, GPU_SYSTEMS, n=1)
    raise InputError(
        f"{option('gpu', name)}: there are no kernel timings for that GPU. "
        f"{f'Did you mean {near[0]}? ' if near else ''}The choices are: {', '.join(GPU_SYSTEMS)}."
    )


def find_model(name: str) -> Model:
    folder = Path(name).expanduser()
    folder = folder.parent if folder.name == "config.json" else folder
    if name and folder.is_dir() and (folder / "config.json").exists():
        return _read(name, str(folder.resolve()))
    return _named(name)


@cache
def _named(name: str) -> Model:
    bundled = _bundled()
    precision = next((_PRECISION_WORDS[word] for word in _words(name) if word in _PRECISION_WORDS), None)
    if exact := next((path for path in bundled if name.lower() in (path.lower(), _leaf(path))), None):
        return Model(exact, bundled[exact], precision or bundled[exact].precision, _twin(bundled[exact]))
    stem = _SAME_SHAPE.get(_leaf(name)) or _SAME_SHAPE.get(_stem(name), _stem(name))
    if relatives := [path for path in bundled if _stem(path) == stem]:
        path = next((path for path in relatives if bundled[path].precision == precision), relatives[0])
        # The relative may be a quantised copy, whose precision and cache say nothing of the named model.
        is_copy = any(word in _PRECISION_WORDS for word in _words(path)) and bundled[path].precision != precision
        facts = attrs.evolve(bundled[path], precision="bf16", has_fp8_kv=False) if is_copy else bundled[path]
        return Model(name, facts, precision or facts.precision, _twin(facts), is_stand_in=True)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise _unknown(name, "it is not a bundled model, a Hugging Face id or a folder with a config.json")
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() not in ("", "0", "false"):
        raise _unknown(name, "it is not a bundled model, and HF_HUB_OFFLINE forbids fetching its config.json")
    return _read(name, name)


def _read(name: str, path: str) -> Model:
    try:
        facts = model_facts(path)
    except UnsupportedError as error:
        raise _unknown(name, str(error)) from None
    return Model(name, facts, facts.precision, _twin(facts))


def _unknown(name: str, cause: str) -> InputError:
    by_stem = {_stem(path): path for path in reversed(_bundled())}
    near = [by_stem[stem] for stem in get_close_matches(_stem(name), by_stem, n=4, cutoff=0)]
    return InputError(
        f"{option('model', name)}: {cause}. The nearest bundled models are: {', '.join(near)}. "
        "For another, give a folder with its config.json."
    )


@cache
def _bundled() -> dict[str, ModelFacts]:
    """Original checkpoints come before their quantised copies."""
    paths = sorted(bundled_models(), key=lambda path: any(word in _PRECISION_WORDS for word in _words(path)))
    return {path: model_facts(path) for path in paths}


def _twin(facts: ModelFacts) -> str:
    return next((path for path, other in _bundled().items() if other.shape == facts.shape), facts.path)


def _leaf(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _words(name: str) -> list[str]:
    return _leaf(name).split("-")


def _stem(name: str) -> str:
    """The name without its publisher, tuning, date and precision, none of which changes the model's shape."""
    return "-".join(word for word in _words(name) if not (word in _PRECISION_WORDS or _TUNING_WORDS.fullmatch(word)))
