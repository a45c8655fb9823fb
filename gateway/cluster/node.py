"""What an actor has of the Ray node that it runs on."""

import socket

import ray
from msgspec.structs import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import machine

RETRY_SECONDS = 30
"""After a model has failed to load."""

_BACKLOG = 1024


def listen() -> socket.socket:
    """A socket on any port of the one address that Ray knows the node by."""
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=_BACKLOG)


def within_its_share(config: EngineConfig) -> EngineConfig:
    """Limits an engine or a stage to the GPUs or cores that Ray gave it, and to as much RAM and disk."""
    context = ray.get_runtime_context()
    [node] = [one for one in ray.nodes() if one["NodeID"] == context.get_node_id()]
    stages = config.pipeline_parallel_size  # which divide the threads among them
    if gpus := (assigned := context.get_assigned_resources()).get("GPU"):
        own = min(1.0, gpus)  # ranks have whole ones
        return replace(config, device="cuda", memory_share=own, host_share=gpus / node["Resources"]["GPU"])
    share = assigned["CPU"] / node["Resources"]["CPU"]
    threads = config.threads or max(1, round(machine.usable_cores() * share)) * stages
    return replace(config, device="cpu", threads=threads, memory_share=min(share, config.memory_share))
