"""One Redis, a group under Sentinel and a cluster, as the faults see them."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack

from harness.programs import Redis, running_redis, wait_for
from harness.redis_groups import RedisCluster, SentinelGroup, running_cluster, running_sentinels
from saltgate.gateway.redis_servers.sharding import hash_tag, slot_of


class Topology(ABC):
    url: str
    servers: list[Redis]
    shards = 1

    @abstractmethod
    def primary_of(self, shard: int) -> Redis: ...

    def any_primary(self) -> tuple[Redis, list[int]]:
        """With the shards that it serves."""
        primaries = [self.primary_of(shard) for shard in range(self.shards)]
        chosen = random.choice(primaries)
        return chosen, [shard for shard, primary in enumerate(primaries) if primary is chosen]

    def repair(self) -> None:
        """Start what was killed, and wait until the servers could take the next fault."""
        for server in self.servers:
            if server.process.poll() is not None:
                server.start()


class OneServer(Topology):
    def __init__(self, stack: ExitStack) -> None:
        self.servers = [stack.enter_context(running_redis())]
        self.url = self.servers[0].url

    def primary_of(self, shard: int) -> Redis:
        return self.servers[0]


class Replicated(Topology):
    group: SentinelGroup | RedisCluster

    @abstractmethod
    def fail_over(self, primary: Redis) -> None:
        """Promote its replica while it is running."""

    def has_promoted(self, replica: Redis) -> bool:
        return bool(replica.info("replication")["role"] == "master")


class Sentinel(Replicated):
    group: SentinelGroup

    def __init__(self, stack: ExitStack) -> None:
        self.group = stack.enter_context(running_sentinels())
        self.url, self.servers = self.group.url, self.group.servers

    def primary_of(self, shard: int) -> Redis:
        return self.group.primary

    def fail_over(self, primary: Redis) -> None:
        self.group.fail_over()

    def has_promoted(self, replica: Redis) -> bool:
        return self.group.primary is replica

    def repair(self) -> None:
        super().repair()
        wait_for(self._assign_roles)

    def _assign_roles(self) -> bool:
        """The sentinels would do so too, but only after many seconds. Returns whether they are in effect."""
        primary = self.group.primary
        [replica] = (one for one in self.servers if one is not primary)
        primary.run("REPLICAOF", "NO", "ONE")
        replica.run("REPLICAOF", "127.0.0.1", str(primary.port))
        return replica.info("replication").get("master_link_status") == "up"


class Cluster(Replicated):
    group: RedisCluster
    shards = 6

    def __init__(self, stack: ExitStack) -> None:
        # With less time, a busy machine would fail nodes over by itself.
        self.group = stack.enter_context(running_cluster(timeout_ms=2000))
        self.url, self.servers = f"{self.group.url}?shards={self.shards}", self.group.servers

    def slot_of(self, shard: int) -> int:
        return slot_of(hash_tag(shard, self.shards))

    def primary_of(self, shard: int) -> Redis:
        return self.group.primary_of(self.slot_of(shard))

    def fail_over(self, primary: Redis) -> None:
        self.group.fail_over(primary)

    def repair(self) -> None:
        super().repair()
        wait_for(self._all_agree)
        self.group.wait_until_whole()
        for primary in self.group.primaries:
            self.group.wait_until_replicated(primary)

    def _all_agree(self) -> bool:
        """On the primary of each slot, and that it has a replica."""
        views = [sorted(server.run("CLUSTER", "SLOTS")) for server in self.servers]
        owners = [[(first, last, primary[1]) for first, last, primary, *_ in view] for view in views]
        return all(one == owners[0] for one in owners) and all(len(one) > 3 for view in views for one in view)


TOPOLOGIES: dict[str, Callable[[ExitStack], Topology]] = {
    "one": OneServer,
    "sentinel": Sentinel,
    "cluster": Cluster,
}
