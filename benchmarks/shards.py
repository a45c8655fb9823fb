"""How a Redis cluster's primaries share the scripts' work, and what a request costs Redis. Exits 1 on a miss.

Prepaid tenants with every limit set send requests to an instant upstream. This release on a cluster of three
primaries with replicas takes turns with itself on one Redis, and with the baseline on one Redis.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import click
import psutil

from benchmarks import overhead, servers
from harness.programs import Redis, running_postgres, running_redis
from harness.redis_groups import running_cluster

MOST_OF_THE_SCRIPTS = 0.45
MOST_OF_THE_BASELINE = 0.5

_CLUSTER, _ONE, _BASELINE = "On a cluster", "On one Redis", "Baseline, on one Redis"
_CONNECTIONS = 64
_NODE_TIMEOUT_MS = 15_000  # Redis's default, which sets how much the nodes gossip
_ANY_TENANT = """
local requests = {}
function init()
  math.randomseed(os.time())
  for index, key in ipairs(keys) do
    wrk.headers["Authorization"] = "Bearer " .. key
    requests[index] = wrk.format()
  end
end
function request()
  return requests[math.random(#requests)]
end
"""


@dataclass
class Setup:
    """A gateway and its Redis servers, with what those have spent during its turns, in microseconds."""

    url: str
    primaries: Sequence[Redis]
    replicas: Sequence[Redis]
    requests: int = 0
    cpu: Counter[Redis] = field(default_factory=Counter)
    scripts: Counter[Redis] = field(default_factory=Counter)

    def load(self, script: Path, seconds: int) -> int:
        return overhead.load(servers.Endpoint(self.url), script, _CONNECTIONS, seconds).requests

    def take_turn(self, script: Path, seconds: int) -> None:
        self._count(-1)
        self.requests += self.load(script, seconds)
        self._count(+1)

    def cpu_of(self, some: Sequence[Redis]) -> float:
        """For each request."""
        return sum(self.cpu[one] for one in some) / self.requests

    def _count(self, sign: int) -> None:
        for one in (*self.primaries, *self.replicas):
            self.cpu[one] += sign * round(1e6 * sum(psutil.Process(one.process.pid).cpu_times()[:2]))
            commands = one.info("commandstats")
            self.scripts[one] += sign * sum(commands[name]["usec"] for name in commands if "eval" in name)


def make_tenants(gateway: servers.Saltgate, count: int) -> list[str]:
    """Their keys."""
    with ThreadPoolExecutor(16) as threads:
        made = threads.map(lambda _: gateway.new_tenant(credit="1000000", **overhead.LIMITS), range(count))
        return [endpoint.key for _, endpoint in made]


def report(setups: dict[str, Setup]) -> bool:
    """Whether the targets are met."""
    baseline = setups.get(_BASELINE)
    most = baseline.cpu_of(baseline.primaries) if baseline else None
    print(f"{'Redis, µs of CPU for each request':34}{'requests':>9}{'primaries':>11}{'':7}{'replicas':>9}")
    for name, setup in setups.items():
        cpu = setup.cpu_of(setup.primaries)
        share = f"({cpu / most:.2f})" if most else ""
        print(f"{name:34}{setup.requests:9,}{cpu:11.0f} {share:6}{setup.cpu_of(setup.replicas):9.0f}")
    cluster = setups[_CLUSTER]
    times = [cluster.scripts[primary] for primary in cluster.primaries]
    shares = [own / sum(times) for own in times]
    print("Each primary's share of the scripts' time:", ", ".join(f"{share:.1%}" for share in shares))
    is_cheap = not most or cluster.cpu_of(cluster.primaries) <= MOST_OF_THE_BASELINE * most
    return is_cheap and max(shares) <= MOST_OF_THE_SCRIPTS


_PROGRAM = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--baseline", type=_PROGRAM, help="The saltgate program of an earlier release.")
@click.option("--tenants", type=click.IntRange(1, 10_000), default=1000, show_default=True)
@click.option("--workers", type=click.IntRange(1, 16), default=2, show_default=True)
@click.option("--rounds", type=click.IntRange(1, 20), default=2, show_default=True)
@click.option("--seconds", type=click.IntRange(1, 60), default=8, show_default=True, help="Of each turn.")
def main(baseline: Path | None, tenants: int, workers: int, rounds: int, seconds: int) -> None:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mock = stack.enter_context(servers.mock_upstream(scratch))
        upstream = "--upstream", f"{overhead.MODEL}={mock.url}/v1"
        postgres = stack.enter_context(running_postgres(max_connections=100 * workers))

        # The tenants are made once, by the oldest release, and each gateway gets a copy of that database.
        template = postgres.new_database()
        flags = *upstream, "--database-url", template
        with servers.saltgate(scratch, *flags, script=baseline or servers.SALTGATE) as first:
            keys = make_tenants(first, tenants)
        listed, script = ", ".join(f'"{key}"' for key in keys), scratch / "request.lua"
        script.write_text(f"local keys = {{{listed}}}{overhead.SCRIPT}{_ANY_TENANT}")

        def serve(program: Path, redis_url: str) -> str:
            stores = "--database-url", postgres.new_database(copy_of=template), "--redis-url", redis_url
            folder = Path(tempfile.mkdtemp(dir=scratch))
            flags = *upstream, *stores, "--workers", str(workers)
            return stack.enter_context(servers.saltgate(folder, *flags, script=program)).url

        cluster = stack.enter_context(running_cluster(timeout_ms=_NODE_TIMEOUT_MS))
        primaries = cluster.primaries
        replicas = [one for one in cluster.servers if one not in primaries]
        setups = {_CLUSTER: Setup(serve(servers.SALTGATE, cluster.url), primaries, replicas)}
        for name, program in ((_ONE, servers.SALTGATE), (_BASELINE, baseline)):
            if program:
                redis = stack.enter_context(running_redis())
                setups[name] = Setup(serve(program, redis.url), [redis], [])

        for setup in setups.values():
            setup.load(script, seconds)
        for _ in range(rounds):
            for setup in setups.values():
                setup.take_turn(script, seconds)
    raise SystemExit(not report(setups))


if __name__ == "__main__":
    main()
