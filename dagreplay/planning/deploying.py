"""What to start for a planned server: the engines, and the router in front of them."""

from dagreplay.hardware.catalogue import find_gpu
from dagreplay.hardware.launching import checkpoint_notes, launch_commands
from sim.config import Batching, Pool

_SGLANG_ROUTER = "python -m sglang_router.launch_router --worker-urls URL... --policy"
_ROUTER_COMMANDS = {
    "session": f"{_SGLANG_ROUTER} manual --assignment-mode min_group",
    "sglang-cache-aware": f"{_SGLANG_ROUTER} cache_aware",
    "round-robin": f"{_SGLANG_ROUTER} round_robin",
    "dynamo-kv": "python -m dynamo.frontend --router-mode kv",
}


def commands_of(server: Batching) -> dict[str, str]:
    pools: dict[str, Pool] = {"server": server, "decode": server, "prefill": server.prefill or server}
    commands = {
        f"{pools[role].replicas // pools[role].deployment.dp} x {role}": command
        for role, command in launch_commands(server).items()
    }
    if server.total_replicas > 1:
        is_dp_aware = server.deployment.dp > 1 and server.deployment.engine == "sglang" and server.router != "dynamo-kv"
        commands["router"] = _ROUTER_COMMANDS[server.router] + " --dp-aware" * is_dp_aware
    return commands


def deployment_notes(server: Batching) -> list[str]:
    """What the commands leave to the user."""
    deployment, notes = server.deployment, checkpoint_notes(server)
    if server.router == "session":
        notes.append("Clients must send each session's id in the header x-smg-routing-key.")
    if server.router == "dynamo-kv":
        notes.append("Workers on one machine each need ports of their own, for cache events and KV transfer.")
    elif deployment.dp > 1 and deployment.engine == "vllm":
        notes.append("Start each rank with its own --data-parallel-rank and --port, so that the router can choose it.")
    if server.prefill and server.prefill.host_blocks and deployment.engine == "vllm":
        notes.append("vLLM takes one KV connector, so join the prefill pool's offloading and NIXL in a MultiConnector.")
    machine_gpus = find_gpu(deployment.gpu or "").machine_gpus
    if any((pool.deployment.gpus or 1) * pool.deployment.dp > machine_gpus for pool in server.pools):
        notes.append("A copy of the model spans machines, so add the engine's flags for joining them.")
    return notes
