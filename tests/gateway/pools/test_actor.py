"""A replica's actor, without Ray."""

from types import SimpleNamespace

import msgspec
import psutil

from harness.programs import wait_for
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.engine.loading import sizing
from saltgate.engine.process import watchdog
from saltgate.gateway.cluster import actor, node
from saltgate.gateway.cluster.settings import ReplicaSettings


def test_an_engine_that_hangs_is_replaced(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(node.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(node, "within_its_share", lambda config: config)
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 2)
    config = EngineConfig(model=str(tiny_model), device="cpu", threads=1, kv_cache_tokens=4096)
    assignment = actor.Assignment("rep_1", ReplicaSettings(config, str(tmp_path)), b"key")
    others = psutil.Process().children()
    replica = actor.ReplicaActor(msgspec.json.encode(assignment))

    def status():
        return msgspec.json.decode(replica.report(), type=actor.ReplicaReport).status

    try:
        wait_for(lambda: status().phase == "ready", 120)
        [engine] = set(psutil.Process().children()).difference(others)
        engine.suspend()
        wait_for(lambda: "does not answer" in status().detail)
        wait_for(lambda: status().phase == "ready", 120)
        assert not engine.is_running()
    finally:
        replica.stop(delete_cache=True)


def test_replicas_on_a_nodes_gpus_split_its_ram_and_disk(monkeypatch):
    context = SimpleNamespace(get_assigned_resources=lambda: {"GPU": 2}, get_node_id=lambda: "node")
    monkeypatch.setattr(node.ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(node.ray, "nodes", lambda: [{"NodeID": "node", "Resources": {"GPU": 8}}])
    monkeypatch.setattr(sizing.machine, "free_memory", lambda: 8000)
    alone = EngineConfig(model="any", tiers=TierConfig(ram_tokens=None, disk_tokens=None))
    sizes = [
        (sizing.ram_blocks(one, 1), sizing.disk_blocks(one, 800))
        for one in (alone, node.within_its_share(alone))
    ]
    assert sizes == [(800, 200), (200, 50)]
