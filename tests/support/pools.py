"""Gateways on a real Ray cluster."""

import psutil

from harness.programs import wait_for
from harness.ray_cluster import RAY_ENVIRONMENT
from tests.support.server import MODEL, Tenant, serve_tiny

ADMIN_KEY = "an admin key that two gateways share"
SMALL = "--kv-cache-tokens", 8192, "--ram-cache-tokens", 0, "--disk-cache-tokens", 65536
EXACT = "--quantization", "none", "--dtype", "float32"


def serve_on_ray(folder, name, model, address, *arguments):
    """Each gateway has a data folder of its own, and all name the same folders on the nodes."""
    (folder / name).mkdir(exist_ok=True)
    folders = "--cache-dir", folder / "cache", "--weights-dir", folder / "weights"
    options = {"env": RAY_ENVIRONMENT | {"SALTGATE_ADMIN_KEY": ADMIN_KEY}, "admin_key": ADMIN_KEY}
    return serve_tiny(folder / name, model, "--ray-address", address, *folders, *arguments, **options)


def at(server, tenant):
    return Tenant(tenant.id, tenant.key_id, tenant.secret, server)


def replicas(server):
    return sorted(server.admin("GET", "/replicas").json()["data"], key=lambda one: one["number"])


def await_ready(*servers, decode, prefill=0):
    def are_ready(server):
        seen, listed = server.metrics(), replicas(server)
        counts = [seen.get(("saltgate_replicas", MODEL, role, "ready")) for role in ("decode", "prefill")]
        return counts == [decode, prefill] and {one["status"]["phase"] for one in listed} == {"ready"}

    for server in servers:
        wait_for(lambda server=server: are_ready(server), seconds=180)


def counted(server, name, *labels):
    return server.metrics().get((f"saltgate_{name}_total", MODEL, *labels), 0)


def requests_by_replica(*servers):
    numbers = [one["number"] for one in replicas(servers[0])]
    return [sum(counted(one, "replica_requests", str(number)) for one in servers) for number in numbers]


def processes_of(cluster, replica):
    """Its node, and its actor followed by its engine."""
    for node in cluster.nodes:
        for process in node.processes():
            try:
                ports = [one.laddr.port for one in process.net_connections() if one.status == "LISTEN"]
                if replica["status"]["port"] in ports and process.children():
                    return node, [process, *process.children()]
            except psutil.NoSuchProcess:
                continue
    raise AssertionError(f"no process listens for {replica}")


def ask_leased(tenant, text):
    marked = {"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    messages = [{"role": "user", "content": "Go on."}]
    answer = tenant.anthropic.messages.with_raw_response.create(
        model=MODEL, system=[marked], messages=messages, max_tokens=2
    )
    return answer.parse().usage, answer.http_response.json()["saltgate"]["cache"]["reused_tokens"]
