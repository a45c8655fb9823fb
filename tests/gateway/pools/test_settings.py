import pytest

from harness.programs import free_port
from saltgate.engine.config import EngineConfig
from saltgate.gateway.cluster.settings import ReplicaSettings
from tests.support.server import serve_tiny


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--replicas 2", "--replicas is for engines on Ray; add --ray-address"),
        ("--transfer-deadline-ms 9", "--transfer-deadline-ms is for engines on Ray"),
        ("--ray-address head", "must be HOST:PORT"),
        ("--ray-address http://127.0.0.1:8265", "or ray://HOST:10001"),
        ("--ray-address 127.0.0.1:1 --replicas 0", "--replicas"),
        ("--ray-address 127.0.0.1:1 --upstream a=http://127.0.0.1:1", "--ray-address is for an engine"),
    ],
)
def test_settings_that_cannot_apply_are_refused(run, line, problem):
    result = run(f"serve --port 0 {line}")
    assert (result.exit_code, problem in result.output) == (2, True), result.output


def test_a_table_may_set_its_own_replicas(run, tmp_path, monkeypatch):
    served = []
    monkeypatch.setattr(
        "saltgate.gateway.server.serve.serve",
        lambda _address, config, _models, _spares: served.append(config),
    )
    (tmp_path / "saltgate.toml").write_text(
        "replicas = 3\n[models.a]\nprefill_replicas = 2\n[models.b]\nreplicas = 1"
    )
    assert run("serve --port 0 --ray-address 127.0.0.1:1").exit_code == 0
    assert [(one.replicas, one.prefill_replicas) for one in served[0].pools.values()] == [(3, 2), (1, 0)]


def test_only_another_model_or_block_size_keeps_gateways_and_replicas_apart():
    def key(**changes):
        return ReplicaSettings(EngineConfig(**{"model": "a"} | changes), "/cache").key_from(b"the pool's")

    assert key() == key(max_num_seqs=7, quantization="int4")
    assert len({key(), key(model="b"), key(block_size=32)}) == 3


def test_a_cluster_out_of_reach_is_named_at_once(tmp_path, tiny_model):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(AssertionError, match=f"cannot reach Ray at {address}"):
        serve_tiny(tmp_path, tiny_model, "--ray-address", address)
