"""All use of NVIDIA's aiconfigurator-core, which has measured kernel timings and model configurations."""

import logging
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

import attrs

from graphcore.errors import InputError
from sim.config import EngineName, KvPrecision, Precision

_PACKAGE = "aiconfigurator-core"
_TYPICAL_CONTEXT_TOKENS = 32_768
_PRECISION_OF_MODE: dict[str, Precision] = {"fp4": "fp4", "fp8": "fp8", "int4": "int4"}

_LOADED_TABLES: dict[tuple[str, str], object] = {}
"""The library takes a second to load a GPU's tables, and drops them with the last handle that uses them."""


class UnsupportedError(Exception):
    """The library cannot describe or time what was asked."""


@cache
def _sdk(module: str) -> Any:
    # It logs each table that it substitutes. What matters of that is in `Kernels.measured`.
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    try:
        return import_module(f"aiconfigurator_core.sdk.{module}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"Estimates need {_PACKAGE} ({error}), which runs on Python 3.11 to 3.13. "
            'Install the hardware extra, as in: pip install ".[hardware]". The presets need no extra.'
        ) from None


def library_name() -> str:
    return f"{_PACKAGE} {version(_PACKAGE)}"


@attrs.frozen
class ModelFacts:
    path: str
    shape: str
    """Equal for models that run the same kernels."""
    heads: int
    experts: int
    context_tokens: int
    precision: Precision
    has_mxfp4_experts: bool
    has_fp8_dense: bool
    has_fp8_kv: bool
    """The checkpoint asks for an 8-bit KV cache, which engines then use by default."""
    has_own_code: bool


def bundled_models() -> list[str]:
    return sorted(_sdk("common").DefaultHFModels)


@cache
def model_facts(path: str) -> ModelFacts:
    """For a model that is neither bundled nor a folder, the library downloads config.json from Hugging Face."""
    utils, helpers = _sdk("utils"), _sdk("models.helpers")
    try:
        config = utils.get_model_config_from_model_path(path)
        modes = helpers._infer_quant_modes_from_raw_config(config["raw_config"])
    except Exception as error:  # It raises many types, for a download, a file or an architecture.
        raise UnsupportedError(_first_sentence(error)) from None
    experts = config["num_experts"] or 0
    dense_mode, experts_mode = (getattr(modes.get(f"{part}_quant_mode"), "name", "") for part in ("gemm", "moe"))
    mode = experts_mode if experts else dense_mode
    return ModelFacts(
        path,
        repr([value for key, value in config.items() if key not in ("context", "raw_config")]),
        config["n"],
        experts,
        config["context"],
        next((precision for part, precision in _PRECISION_OF_MODE.items() if part in mode), "bf16"),
        "mxfp4" in mode,
        "fp8" in dense_mode,
        config["raw_config"].get("kv_cache_quant_algo") == "fp8",
        "auto_map" in config["raw_config"],
    )


@attrs.frozen
class GpuFacts:
    name: str
    system: str
    """The library's name for it."""
    memory_bytes: int
    has_fp8: bool
    has_fp4: bool
    machine_gpus: int
    linked_gpus: int
    """How many share the fastest interconnect."""
    network_gb_per_s: float
    """From one GPU to another machine."""


@cache
def gpu_facts(name: str, system: str) -> GpuFacts:
    spec = _sdk("perf_database").load_system_spec(system)
    gpu, node = spec["gpu"], spec["node"]
    return GpuFacts(
        name,
        system,
        memory_bytes=gpu["mem_capacity"],
        has_fp8=bool(gpu.get("fp8_tc_flops")),
        has_fp4=bool(gpu.get("fp4_tc_flops")),
        machine_gpus=node["num_gpus_per_node"],
        linked_gpus=node.get("num_gpus_per_rack", node["num_gpus_per_node"]),
        network_gb_per_s=node["inter_node_bw"] / 1e9,
    )


@attrs.frozen
class Modes:
    """The library's names for the number formats of the dense layers, the experts and attention."""

    dense: str
    experts: str
    attention: str


@attrs.frozen
class Memory:
    """Of one GPU."""

    weight_bytes: int
    working_bytes: int
    kv_bytes_per_token: int


class Kernels:
    """One model in one layout. With data-parallel attention, a batch is that of one rank, and all are as busy."""

    def __init__(
        self,
        path: str,
        system: str,
        engine: EngineName,
        modes: Modes,
        kv_precision: KvPrecision,
        *,
        tp: int,
        ep: int,
        dp: int,
    ) -> None:
        self._engine, self.measured = engine, True
        """Whether every time so far came from measured kernels, and none from the library's own extrapolation."""
        databases, compiler = _sdk("perf_database"), _sdk("engine")
        try:
            config = _sdk("config_builders").build_model_config(
                tp_size=tp,
                pp_size=1,
                attention_dp_size=dp,
                moe_tp_size=tp * dp // ep,
                moe_ep_size=ep,
                gemm_quant_mode=modes.dense,
                moe_quant_mode=modes.experts,
                fmha_quant_mode=modes.attention,
                kvcache_quant_mode="fp8" if kv_precision == "fp8" else "bfloat16",
            )
            self._model = _sdk("models").get_model(path, config, engine)
            # EngineHandle.compile does the same, but only in the mode that refuses what was not measured.
            self._database = databases.get_database_view(system, engine, "current", database_mode="HYBRID")
            spec = compiler.build_engine_spec_json(
                self._model,
                model_path=path,
                system=system,
                backend=engine,
                backend_version=self._database.version,
                kv_block_size=None,
                systems_path=None,
                nextn=0,
                database=self._database,
            )
            self._handle = compiler.EngineHandle(compiler.aiconfigurator_core.engine_spec_bincode_from_json(spec))
        except Exception as error:
            raise UnsupportedError(_first_sentence(error)) from None
        _LOADED_TABLES.setdefault((system, engine), self._handle)

    def decode_ms(self, batch: int, context_tokens: int) -> float:
        return self._asked(self._handle.predict_decode_latency, batch, context_tokens)

    def prefill_ms(self, tokens: int, cached_tokens: int) -> float:
        return self._asked(self._handle.predict_prefill_latency, 1, cached_tokens + tokens, cached_tokens)

    def _asked(self, question: Any, *sizes: int) -> float:
        try:
            milliseconds = float(question(*sizes))
        except Exception as error:
            raise UnsupportedError(_first_sentence(error)) from None
        self.measured &= self._handle.last_provenance() is None
        return milliseconds

    def memory(self, step_tokens: int) -> Memory:
        sizes = {"batch_size": 1, "beam_width": 1, "isl": 1, "osl": 1, "num_tokens": step_tokens, "max_seq_len": 1}
        backend = _sdk("backends.factory").get_backend(self._engine)
        gib = backend._get_memory_usage(self._model, self._database, **sizes)
        # A sliding window or a recurrent state costs the same for any length, so it is spread over a typical one.
        token_bytes = self._model.get_kvcache_bytes_per_sequence(_TYPICAL_CONTEXT_TOKENS) / _TYPICAL_CONTEXT_TOKENS
        if token_bytes < 1:
            raise UnsupportedError("it does not know the size of this model's KV cache")
        working_gib = gib["activations"] + gib["others"] + gib["nccl"]
        return Memory(round(gib["weights"] * 2**30), round(working_gib * 2**30), round(token_bytes))


def _first_sentence(error: Exception) -> str:
    return (str(error) or type(error).__name__).split(" at /")[0].split(". ")[0].splitlines()[0].rstrip(".")
