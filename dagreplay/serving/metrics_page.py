"""/metrics, under vLLM's names, so that whatever reads a real server reads this one."""

from sim.config import Batching


def metrics_page(config: Batching) -> str:
    lines = ["# TYPE vllm:cache_config_info gauge"]
    for replica in range(config.replicas):
        # vLLM counts the one block that it keeps back.
        labels = f'block_size="{config.block_tokens}",engine="{replica}",num_gpu_blocks="{config.kv_blocks + 1}"'
        lines.append(f"vllm:cache_config_info{{{labels}}} 1")
    return "".join(f"{line}\n" for line in lines)
