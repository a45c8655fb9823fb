"""Throw-away Redis clusters and Sentinel groups on loopback, and the faults that they are made to survive."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from harness.programs import Redis, free_port, wait_for

SERVICE = "saltgate"
_SLOTS = 16384
_QUICK_REPLICATION = "--repl-diskless-sync-delay", "0", "--repl-diskless-load", "swapdb"


class _Group:
    """Servers that replicate. Each may be stopped and started again, and then has lost its data."""

    def __init__(self, stack: ExitStack, program: str | None, options: Sequence[str]) -> None:
        self._stack, self._program, self._options = stack, program, options
        self.servers: list[Redis] = []

    @property
    def running(self) -> list[Redis]:
        return [server for server in self.servers if server.process.poll() is None]

    def replicas_of(self, primary: Redis) -> list[Redis]:
        return [one for one in self.running if one.info("replication").get("master_port") == primary.port]

    def wait_until_replicated(self, primary: Redis) -> None:
        """Until the primary has a replica, with all that was written so far."""
        written = primary.info("replication")["master_repl_offset"]

        def has_it(replica: Redis) -> bool:
            state = replica.info("replication")
            return bool(state.get("master_link_status") == "up" and state["slave_repl_offset"] >= written)

        wait_for(lambda: (replicas := self.replicas_of(primary)) and all(map(has_it, replicas)))

    def stop_replicating(self, primary: Redis) -> None:
        """Keep what is written from now on from the primary's replicas, so that a failover loses it."""
        self.wait_until_replicated(primary)
        primary.run("ACL", "SETUSER", "default", "-psync", "-sync")
        primary.run("CLIENT", "KILL", "TYPE", "replica")

    def resume_replicating(self, server: Redis) -> None:
        server.run("ACL", "SETUSER", "default", "+@all")

    def _folder(self) -> str:
        return self._stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-redis-"))

    def _started(self, server: Redis) -> Redis:
        server.start()
        self._stack.callback(server.stop)
        return server

    def _add_server(self, *options: str) -> Redis:
        server = Redis(self._folder(), *_QUICK_REPLICATION, *options, *self._options, program=self._program)
        self.servers.append(self._started(server))
        return server


class RedisCluster(_Group):
    def form(self, primaries: int, replicas: int, timeout_ms: int) -> None:
        settings = f"--cluster-enabled yes --cluster-node-timeout {timeout_ms}"
        settings += " --cluster-require-full-coverage no"
        settings += " --cluster-replica-validity-factor 0 --cluster-allow-replica-migration no"
        buses = []
        for number in range(primaries * (1 + replicas)):
            buses.append(str(free_port()))
            server = self._add_server(*settings.split(), "--cluster-port", buses[-1])
            server.run("CLUSTER", "SET-CONFIG-EPOCH", str(number + 1))
            if number < primaries:
                first, stop = (round(_SLOTS * edge / primaries) for edge in (number, number + 1))
                server.run("CLUSTER", "ADDSLOTSRANGE", str(first), str(stop - 1))
            for other, bus in zip(self.servers[:-1], buses, strict=False):
                server.run("CLUSTER", "MEET", "127.0.0.1", str(other.port), bus)
        ids = [_id_of(server) for server in self.servers]
        wait_for(lambda: all(one in _nodes_of(server) for server in self.servers for one in ids))
        for number, server in enumerate(self.servers[primaries:]):
            server.run("CLUSTER", "REPLICATE", ids[number % primaries])
        wait_for(lambda: all(_nodes_of(one).count("slave") == primaries * replicas for one in self.servers))
        self.wait_until_whole()
        for primary in self.servers[:primaries] if replicas else ():
            self.wait_until_replicated(primary)
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{one.port}" for one in self.servers)

    @property
    def primaries(self) -> list[Redis]:
        return [one for one in self.running if self.slots_of(one)]

    def slots_of(self, server: Redis) -> list[range]:
        """The slots that a server takes for its own."""
        ranges = server.run("CLUSTER", "SLOTS")
        return [range(first, last + 1) for first, last, owner, *_ in ranges if owner[1] == server.port]

    def primary_of(self, slot: int) -> Redis:
        owners = wait_for(lambda: [one for one in self.running if any(slot in r for r in self.slots_of(one))])
        return owners[0]

    def wait_until_whole(self) -> None:
        """Until every running node serves, and sees running primaries for all slots."""

        def is_whole(server: Redis) -> bool:
            ports, ranges = {one.port for one in self.running}, server.run("CLUSTER", "SLOTS")
            served = sum(last - first + 1 for first, last, owner, *_ in ranges if owner[1] in ports)
            return served == _SLOTS and b"cluster_state:ok" in server.run("CLUSTER", "INFO")

        wait_for(lambda: all(map(is_whole, self.running)))

    def fail_over(self, primary: Redis) -> Redis:
        """Promote a replica at once, with whatever it has. `primary.stop()` leaves that to the cluster."""
        replica = self.replicas_of(primary)[0]
        replica.run("CLUSTER", "FAILOVER", "TAKEOVER")
        self.wait_until_whole()
        return replica

    def move_slot(self, slot: int, target: Redis) -> None:
        for _ in self.moving_slot(slot, target):
            pass

    def moving_slot(self, slot: int, target: Redis) -> Iterator[None]:
        """Move a slot as `redis-cli --cluster reshard` does, with a pause before each key and at the end."""
        source, number = self.primary_of(slot), str(slot)
        target.run("CLUSTER", "SETSLOT", number, "IMPORTING", _id_of(source))
        source.run("CLUSTER", "SETSLOT", number, "MIGRATING", _id_of(target))
        while keys := source.run("CLUSTER", "GETKEYSINSLOT", number, "1"):
            yield
            source.run("MIGRATE", "127.0.0.1", str(target.port), keys[0], "0", "5000")
        yield
        for server in dict.fromkeys([target, source, *self.primaries]):
            server.run("CLUSTER", "SETSLOT", number, "NODE", _id_of(target))


class SentinelGroup(_Group):
    def form(self, sentinels: int, replicas: int, timeout_ms: int) -> None:
        primary = self._add_server()
        for _ in range(replicas):
            self._add_server("--replicaof", "127.0.0.1", str(primary.port))
        self.wait_until_replicated(primary)
        self.sentinels = []
        for _ in range(sentinels):
            (config := Path(folder := self._folder(), "sentinel.conf")).write_text(
                f"sentinel monitor {SERVICE} 127.0.0.1 {primary.port} {sentinels // 2 + 1}\n"
                f"sentinel down-after-milliseconds {SERVICE} {timeout_ms}\n"
                f"sentinel failover-timeout {SERVICE} {3 * timeout_ms}\n"
            )
            self.sentinels.append(self._started(Redis(folder, program=self._program, sentinel_config=config)))
        wanted = {b"num-slaves": b"%d" % replicas, b"num-other-sentinels": b"%d" % (sentinels - 1)}
        wait_for(lambda: all(wanted.items() <= _view_of(one).items() for one in self.sentinels))
        hosts = ",".join(f"127.0.0.1:{one.port}" for one in self.sentinels)
        self.url = f"redis+sentinel://{hosts}/{SERVICE}"

    @property
    def primary(self) -> Redis:
        """The one that the running sentinels agree on. It may have been stopped a moment ago."""

        def agreed() -> list[Redis]:
            ports = {int(_view_of(one)[b"port"]) for one in self.sentinels if one.process.poll() is None}
            return [server for server in self.servers if ports == {server.port}]

        return wait_for(agreed)[0]

    def fail_over(self) -> Redis:
        """Promote a replica, with whatever it has. `primary.stop()` leaves that to the sentinels."""
        old = self.primary

        def has_begun() -> bool:
            with suppress(redis.ResponseError):  # no replica is fit yet, or the last failover has not ended
                return bool(self.sentinels[0].run("SENTINEL", "FAILOVER", SERVICE))
            return self.primary is not old

        wait_for(has_begun)
        return self.successor_of(old)

    def successor_of(self, old: Redis) -> Redis:
        wait_for(lambda: self.primary is not old)
        return self.primary


@contextmanager
def running_cluster(
    *options: str, primaries: int = 3, replicas: int = 1, timeout_ms: int = 1000, program: str | None = None
) -> Iterator[RedisCluster]:
    """`replicas` are for each primary, which counts as failed after `timeout_ms`."""
    with ExitStack() as stack:
        (cluster := RedisCluster(stack, program, options)).form(primaries, replicas, timeout_ms)
        yield cluster


@contextmanager
def running_sentinels(
    *options: str, sentinels: int = 3, replicas: int = 1, timeout_ms: int = 1000, program: str | None = None
) -> Iterator[SentinelGroup]:
    with ExitStack() as stack:
        (group := SentinelGroup(stack, program, options)).form(sentinels, replicas, timeout_ms)
        yield group


def _id_of(server: Redis) -> str:
    return str(server.run("CLUSTER", "MYID").decode())


def _nodes_of(server: Redis) -> str:
    return str(server.run("CLUSTER", "NODES").decode())


def _view_of(sentinel: Redis) -> dict[bytes, bytes]:
    fields = sentinel.run("SENTINEL", "MASTER", SERVICE)
    return dict(zip(fields[::2], fields[1::2], strict=True))
