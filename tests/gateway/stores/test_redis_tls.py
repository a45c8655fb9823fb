"""Sentinel and a cluster over TLS, with passwords."""

import pytest

from harness.programs import Redis, free_port, running_redis, wait_for, write_certificate
from saltgate.gateway.admission.operations import AdmissionStoreError
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.redis_servers.url import RedisUrl
from tests.gateway.stores.test_redis_failover import FEW_RIGHTS


@pytest.fixture
def tls(tmp_path, redis_url):
    certificate, key = write_certificate(tmp_path)
    options = f"--tls-cert-file {certificate} --tls-key-file {key} --tls-ca-cert-file {certificate}"
    return f"{options} --tls-auth-clients no".split(), f"ssl_ca_certs={certificate}"


async def assert_serves(url, trust):
    await RedisStore.check(f"{url}&{trust}", "place")
    async with RedisUrl.parse(f"{url}&{trust}").client(1) as client:
        assert await client.incr("saltgate:count") == 1
    with pytest.raises(AdmissionStoreError, match="certificate verify failed"):
        await RedisStore.check(url, "place")
    with pytest.raises(AdmissionStoreError, match="invalid username-password") as error:
        await RedisStore.check(f"{url}&{trust}".replace("hunter", "gatherer"), "place")
    assert "gatherer" not in str(error.value)


async def test_a_cluster(tls):
    (options, trust), port = tls, free_port()
    role = f"--tls-port {port} --tls-cluster yes --cluster-enabled yes --cluster-port {free_port()}"
    with running_redis(*options, *role.split(), *FEW_RIGHTS) as node:
        node.run("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
        wait_for(lambda: b"cluster_state:ok" in node.run("CLUSTER", "INFO"))
        await assert_serves(f"rediss+cluster://app:hunter2@127.0.0.1:{port}?shards=2", trust)


async def test_sentinel(tls, tmp_path):
    (options, trust), data_port, port = tls, free_port(), free_port()
    (config := tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {data_port} 1\nuser watcher on >hunter3 +@all\n"
    )
    role = f"--tls-port {port} --tls-replication yes"
    sentinel = Redis(str(tmp_path), *options, *role.split(), sentinel_config=config)
    with running_redis(*options, "--tls-port", str(data_port), *FEW_RIGHTS):
        sentinel.start()
        try:
            login = "sentinel_username=watcher&sentinel_password=hunter3"
            await assert_serves(f"rediss+sentinel://app:hunter2@127.0.0.1:{port}/main/1?{login}", trust)
        finally:
            sentinel.stop()
