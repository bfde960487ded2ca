"""From an estimated server back to the commands that start it."""

import json
import shlex
from math import ceil
from typing import Literal, TypeAlias

from dagreplay.hardware.catalogue import find_model
from graphcore.errors import InputError
from graphcore.wording import option
from sim.config import Batching, Deployment, Pool

Role: TypeAlias = Literal["server", "prefill", "decode"]
Flags: TypeAlias = dict[str, object]
"""True stands for a flag with no value. False and None leave the flag out, and a list repeats it."""


def launch_commands(config: Batching) -> dict[Role, str]:
    """For each pool, what starts one copy of the model: a replica, or the `dp` replicas that share their experts.

    A command states every limit, since the engines' defaults change from release to release. It leaves out the
    router, which is another program, and speculation, which needs a draft model. Behind Dynamo's router, an engine
    starts as one of Dynamo's workers.
    """
    pools: dict[Role, Pool] = {"prefill": config.prefill, "decode": config} if config.prefill else {"server": config}
    return {role: _command(pool, role) for role, pool in pools.items()}


def _command(pool: Pool, role: Role) -> str:
    deployment = pool.deployment
    if not (deployment.model and deployment.engine and deployment.gpus):
        raise InputError("The server does not say its deployment.model, deployment.engine and deployment.gpus.")
    alone = {
        "vllm": ("vllm serve", _vllm),
        "sglang": ("python -m sglang.launch_server --model-path", _sglang),
        "trtllm": ("trtllm-serve", _trtllm),
    }
    under_dynamo = {
        "vllm": ("python -m dynamo.vllm --model", _dynamo_vllm),
        "sglang": ("python -m dynamo.sglang --model-path", _dynamo_sglang),
        "trtllm": ("python -m dynamo.trtllm --model", _dynamo_trtllm),
    }
    program, flags_of = (under_dynamo if pool.router == "dynamo-kv" else alone)[deployment.engine]
    words = _checkpoint(deployment.model, deployment)
    for flag, value in flags_of(pool, deployment.gpus, role).items():
        for one in value if isinstance(value, list) else [value]:
            words += [flag] if one is True else [flag, str(one)] if one else []
    return f"{program} {shlex.join(words)}"


def _checkpoint(model: str, deployment: Deployment) -> list[str]:
    """Only fp8 can be had by quantising as the weights are loaded. For the rest, a placeholder says what to find."""
    own, wanted = find_model(model).precision, deployment.precision
    if wanted in (own, None):
        return [model]
    if (own, wanted) == ("bf16", "fp8") and deployment.engine != "trtllm":
        return [model, "--quantization", "fp8"]
    return [f"{str(wanted).upper()}_CHECKPOINT"]


def checkpoint_notes(pool: Pool) -> list[str]:
    """What the commands cannot say about the model that they name."""
    deployment, model = pool.deployment, find_model(pool.deployment.model or "")
    notes = []
    if model.is_stand_in:
        notes.append(
            f"The checkpoint is taken to be in {model.precision}. If it is not, give {option('precision')}."
            + " Put its publisher before its name in the command." * ("/" not in model.name)
        )
    if model.facts.has_own_code:
        notes.append(
            "The checkpoint brings code of its own, so the engine may ask you to trust it (--trust-remote-code)."
        )
    if _context_tokens(pool) > model.facts.context_tokens:
        notes.append(
            f"The model's context is {model.facts.context_tokens:,} tokens. For more, add RoPE scaling settings."
        )
    if deployment.engine == "trtllm" and _kv_type(deployment, fp8="", bf16="bf16"):
        notes.append("The checkpoint asks for an 8-bit KV cache, so turn that off in the engine's configuration.")
    return notes


def _kv_type(deployment: Deployment, *, fp8: str, bf16: str) -> str:
    """Engines refuse or ignore bf16 unless the checkpoint asks for an 8-bit cache, as NVIDIA's fp4 ones do."""
    facts = find_model(deployment.model or "").facts
    asks_for_fp8 = facts.has_fp8_kv or (deployment.precision == "fp4" and not facts.has_mxfp4_experts)
    return fp8 if deployment.kv_precision == "fp8" else bf16 * asks_for_fp8


def _context_tokens(pool: Pool) -> int:
    return min(pool.context_tokens, pool.kv_tokens)


def _host_bytes(pool: Pool) -> int:
    return pool.host_blocks * pool.block_tokens * pool.kv_bytes_per_token


def _vllm(pool: Pool, tp: int, role: Role) -> Flags:
    deployment = pool.deployment
    return {
        "--tensor-parallel-size": tp,
        "--data-parallel-size": deployment.dp > 1 and deployment.dp,
        "--enable-expert-parallel": deployment.ep > 1,
        "--kv-cache-dtype": _kv_type(deployment, fp8="fp8", bf16="bfloat16"),
        "--gpu-memory-utilization": deployment.memory_fraction,
        "--max-model-len": _context_tokens(pool),
        "--max-num-batched-tokens": pool.max_batched_tokens,
        "--max-num-seqs": pool.max_sequences,
        "--kv-offloading-size": ceil(_host_bytes(pool) / 2**30),
        "--kv-transfer-config": role != "server" and '{"kv_connector":"NixlConnector","kv_role":"kv_both"}',
    }


def _sglang(pool: Pool, tp: int, role: Role) -> Flags:
    """Its sizes are for all the data-parallel ranks together, but the host cache's is for each GPU."""
    deployment, dp = pool.deployment, pool.deployment.dp
    return {
        "--tp-size": tp * dp,
        "--dp-size": dp > 1 and dp,
        "--enable-dp-attention": dp > 1,
        "--ep-size": deployment.ep > 1 and deployment.ep,
        "--kv-cache-dtype": _kv_type(deployment, fp8="fp8_e4m3", bf16="bf16"),
        "--mem-fraction-static": deployment.memory_fraction,
        "--context-length": _context_tokens(pool),
        "--chunked-prefill-size": pool.max_batched_tokens * dp,
        "--max-running-requests": pool.max_sequences * dp,
        "--enable-hierarchical-cache": pool.host_blocks > 0,
        "--hicache-size": ceil(_host_bytes(pool) / tp / 1e9),
        "--disaggregation-mode": role != "server" and role,
    }


def _trtllm(pool: Pool, tp: int, role: Role) -> Flags:
    deployment = pool.deployment
    return {
        "--tp_size": tp * deployment.dp,
        "--enable_attention_dp": deployment.dp > 1,
        "--ep_size": deployment.ep > 1 and deployment.ep,
        "--kv_cache_dtype": deployment.kv_precision == "fp8" and "fp8",
        "--free_gpu_memory_fraction": deployment.memory_fraction,
        "--max_seq_len": _context_tokens(pool),
        "--max_num_tokens": pool.max_batched_tokens,
        "--max_batch_size": pool.max_sequences,
        "--enable_chunked_prefill": True,
        "--set": [
            pool.host_blocks and f"kv_cache_config.host_cache_size={_host_bytes(pool) // tp}",
            role != "server" and "cache_transceiver_config.backend=DEFAULT",
        ],
    }


def _dynamo_vllm(pool: Pool, tp: int, role: Role) -> Flags:
    return _vllm(pool, tp, role) | {
        "--disaggregation-mode": role != "server" and role,
        "--kv-events-config": role != "decode" and '{"publisher":"zmq","enable_kv_cache_events":true}',
    }


def _dynamo_sglang(pool: Pool, tp: int, role: Role) -> Flags:
    return _sglang(pool, tp, role) | {
        "--disaggregation-transfer-backend": role != "server" and "nixl",
        "--kv-events-config": role != "decode" and '{"publisher":"zmq"}',
    }


def _dynamo_trtllm(pool: Pool, tp: int, role: Role) -> Flags:
    deployment = pool.deployment
    cache = {"dtype": deployment.kv_precision == "fp8" and "fp8", "host_cache_size": _host_bytes(pool) // tp}
    engine = {
        "enable_chunked_prefill": True,
        "kv_cache_config": {key: value for key, value in cache.items() if value},
        "cache_transceiver_config": role != "server" and {"backend": "DEFAULT"},
    }
    return {
        "--tensor-parallel-size": tp * deployment.dp,
        "--enable-attention-dp": deployment.dp > 1,
        "--expert-parallel-size": deployment.ep > 1 and deployment.ep,
        "--free-gpu-memory-fraction": deployment.memory_fraction,
        "--max-seq-len": _context_tokens(pool),
        "--max-num-tokens": pool.max_batched_tokens,
        "--max-batch-size": pool.max_sequences,
        "--override-engine-args": json.dumps({key: value for key, value in engine.items() if value}),
        "--disaggregation-mode": role != "server" and role,
        "--publish-kv-events": role != "decode",
    }
