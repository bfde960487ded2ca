"""Estimates the presets, and writes them into the package. Run it again after `fit_corrections`."""

from pathlib import Path

import msgspec

import dagreplay
from sim import presets
from sim.config import Batching

_DEPLOYMENTS = {
    "llama-3.1-8b-h100": ("meta-llama/Llama-3.1-8B-Instruct", "h100", "vllm", "bf16", 1, 1),
    "qwen3-32b-2xh200": ("Qwen/Qwen3-32B-FP8", "h200", "vllm", "fp8", 2, 1),
    "llama-3.1-70b-4xh200": ("meta-llama/Llama-3.1-70B-Instruct", "h200", "vllm", "bf16", 4, 1),
    "llama-3.3-70b-4xh100": ("nvidia/Llama-3.3-70B-Instruct-FP8", "h100", "vllm", "fp8", 4, 1),
    "llama-3.3-70b-b200": ("nvidia/Llama-3.3-70B-Instruct-FP4", "b200", "vllm", "fp4", 1, 1),
    "gpt-oss-120b-2xh100": ("openai/gpt-oss-120b", "h100", "vllm", "fp4", 2, 1),
    "gpt-oss-120b-b200": ("openai/gpt-oss-120b", "b200", "vllm", "fp4", 1, 1),
    "minimax-m2.5-4xh200": ("MiniMaxAI/MiniMax-M2.5", "h200", "vllm", "fp8", 4, 1),
    "qwen3.5-397b-8xb200": ("Qwen/Qwen3.5-397B-A17B-FP8", "b200", "sglang", "fp8", 8, 1),
    "deepseek-r1-8xh200": ("deepseek-ai/DeepSeek-R1", "h200", "sglang", "fp8", 8, 1),
    "deepseek-r1-8xb200": ("nvidia/DeepSeek-R1-NVFP4", "b200", "sglang", "fp4", 8, 8),
    "glm-5-8xb200": ("zai-org/GLM-5-FP8", "b200", "sglang", "fp8", 8, 1),
    "kimi-k2.5-4xb200": ("nvidia/Kimi-K2.5-NVFP4", "b200", "vllm", "fp4", 4, 4),
}
_KV_PRECISIONS = {"qwen3-32b-2xh200": "fp8"}


def estimated_presets() -> dict[str, Batching]:
    return {name: _preset(name) for name in _DEPLOYMENTS}


def _preset(name: str) -> Batching:
    """All have one block size, so that `kv_blocks` means the same on each, and a context that any trace fits."""
    options = dict(zip(("model", "gpu", "engine", "precision", "tp", "ep"), _DEPLOYMENTS[name], strict=True))
    config, usual = dagreplay.estimate(**options, kv_precision=_KV_PRECISIONS.get(name)).config, Batching()
    kv_blocks = config.kv_blocks * config.block_tokens // usual.block_tokens
    return msgspec.structs.replace(
        config, block_tokens=usual.block_tokens, kv_blocks=kv_blocks, context_tokens=usual.context_tokens
    )


def main() -> None:
    lines = (msgspec.json.encode({name: config})[1:-1] for name, config in estimated_presets().items())
    Path(presets.__file__).with_suffix(".json").write_bytes(b"{\n" + b",\n".join(lines) + b"\n}\n")


if __name__ == "__main__":
    main()
