"""A replica's actor, without Ray."""

import msgspec
import psutil

from engine.config import EngineConfig
from gateway.server.pools import actor
from gateway.server.pools.settings import ReplicaSettings
from harness.programs import wait_for


def test_an_engine_that_hangs_is_not_reported_as_ready(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(actor.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(actor, "_within_its_share", lambda config: config)
    monkeypatch.setattr(actor, "PATIENCE_SECONDS", 2)
    config = EngineConfig(model=str(tiny_model), device="cpu", threads=1, kv_cache_tokens=4096)
    assignment = actor.Assignment("rep_1", ReplicaSettings(config, str(tmp_path)), b"key")
    others = psutil.Process().children()
    replica = actor.ReplicaActor(msgspec.json.encode(assignment))

    def status():
        return msgspec.json.decode(replica.report(), type=actor.Report).status

    try:
        wait_for(lambda: status().phase == "ready", 120)
        [engine] = set(psutil.Process().children()).difference(others)
        engine.suspend()
        wait_for(lambda: "does not answer" in status().detail)
        engine.resume()
        wait_for(lambda: status().phase == "ready")
    finally:
        replica.stop(delete_cache=True)
