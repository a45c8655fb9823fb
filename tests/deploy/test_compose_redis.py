"""The commands of Compose's Redis services, run as local processes, each on a loopback address of its own."""

import asyncio
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from harness.programs import redis_program, wait_for
from saltgate.gateway.doctor.redis import _findings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127.0.0.0/8")


class Containers:
    def __init__(self, stack, services, network, folder, program):
        self._stack, self._folder, self._programs = stack, folder, Path(program).parent
        self.services = {
            name: one for name, one in services.items() if "REDISCLI_AUTH" in one.get("environment", {})
        }
        self.url = services["saltgate"]["environment"]["SALTGATE_REDIS_URL"].replace(
            "@redis:", f"@{network}.1:"
        )
        for service in self.services.values():
            address = (service["networks"]["stores"] or {}).get("ipv4_address", f"{network}.1")
            assert service["environment"].setdefault("ADDRESS", address) == address

    def up(self):
        servers = [name for name, one in self.services.items() if "depends_on" not in one]
        self.processes = {name: self.run(name) for name in servers}
        for name in servers:
            check = self.services[name]["healthcheck"]["test"][1:]
            wait_for(lambda name=name, check=check: self.run(name, check).wait() == 0)
        for name in self.services.keys() - servers:
            assert self.run(name).wait() == 0

    def run(self, name, command=None):
        service = self.services[name]
        mounted = {one["target"]: one.get("source") for one in service["volumes"]}
        words = [mounted.get(word, word) for word in command or service["command"]]
        env = service["environment"] | {"PATH": f"{self._programs}:{os.environ['PATH']}"}
        (folder := self._folder / name).mkdir(exist_ok=True)
        process = subprocess.Popen(words, env=env, cwd=folder, stdout=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def containers(compose, env_file, tmp_path):
    def up(program, *overlays):
        network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        (tmp_path / ".env").write_text(f"{env_file.read_text()}STORES_NETWORK={network}\n")
        services = compose(*overlays, env_file=tmp_path / ".env")
        (started := Containers(stack, services, network, tmp_path, program)).up()
        return started

    with ExitStack() as stack:
        yield up


@pytest.fixture
def redis_server(missing):
    return redis_program() or missing("Redis", "apt-get install redis-server, or brew install redis")


@pytest.mark.parametrize(
    ("server", "overlays", "last_finding"),
    [
        ("redis_server", [], "will not evict our keys"),
        ("redis_server", ["compose.sentinel.yaml"], "3 of 3 sentinels answer, with a quorum"),
        ("valkey", ["compose.cluster.yaml"], "have 1, 1, 1 of 3 shards"),
    ],
)
def test_the_servers_come_together_and_take_only_the_gateways_password(
    containers, request, server, overlays, last_finding
):
    started = containers(request.getfixturevalue(server), *overlays)

    def findings_if_all_is_well():
        findings = asyncio.run(_findings(started.url))
        return all(one.level == "ok" for one in findings) and findings

    assert last_finding in wait_for(findings_if_all_is_well)[-1].text
    for name in started.processes:
        address, port = (
            started.services[name]["environment"]["ADDRESS"],
            26379 if "sentinel" in name else 6379,
        )
        with redis.Redis(address, port, retry=None) as client, pytest.raises(redis.AuthenticationError):
            client.ping()


def test_one_variable_puts_valkey_in_every_place_of_redis(compose, env_file, tmp_path):
    (tmp_path / ".env").write_text(f"{env_file.read_text()}REDIS_IMAGE=valkey/valkey:9.1.0-alpine\n")
    for overlay, count in ("compose.sentinel.yaml", 5), ("compose.cluster.yaml", 7):
        images = [one.get("image", "") for one in compose(overlay, env_file=tmp_path / ".env").values()]
        assert [one for one in images if "redis" in one or "valkey" in one] == [
            "valkey/valkey:9.1.0-alpine"
        ] * count
