"""Two gateways on two nodes of Ray. One gateway is on a node, and the other comes through Ray's client."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from harness.programs import free_port, wait_for
from harness.ray_cluster import running_ray
from saltgate.gateway.cli import saltgate
from tests.gateway.test_lifecycle import is_gone
from tests.support.pools import (
    SMALL,
    ask_leased,
    at,
    await_ready,
    counted,
    processes_of,
    replicas,
    requests_by_replica,
    serve_on_ray,
)
from tests.support.server import MODEL, events_of

pytestmark = pytest.mark.own_network


@pytest.fixture(scope="module")
def cluster():
    with running_ray(1, 1) as running:
        yield running


@pytest.fixture(scope="module")
def _pool(cluster, tmp_path_factory, tiny_model, postgres, redis_url):
    folder = tmp_path_factory.mktemp("pool")
    options = "--database-url", postgres.new_database(), "--redis-url", redis_url, "--replicas", 2, *SMALL
    with ExitStack() as stack:

        def start(name, address, *more):
            return serve_on_ray(folder, name, tiny_model, address, *options, *more)

        gateways = [
            stack.enter_context(start(name, address))
            for name, address in (("one", cluster.address), ("two", cluster.client_address))
        ]
        yield SimpleNamespace(cluster=cluster, gateways=gateways, folder=folder, start=start)
        assert [one.output for one in gateways if "Traceback" in one.output] == []


@pytest.fixture
def pool(_pool):
    await_ready(*_pool.gateways, decode=2)
    return _pool


def new_tenant(pool, **fields):
    """At each gateway."""
    tenants = [at(one, tenant) for tenant in [pool.gateways[0].new_tenant(**fields)] for one in pool.gateways]
    wait_for(lambda: all(one.id in one.get("/account/prices").text for one in tenants))
    return tenants


def where(pool, action):
    """The replica that the action's one request went to, and the action's result."""
    before, result = requests_by_replica(*pool.gateways), action()
    after = requests_by_replica(*pool.gateways)
    [replica] = [
        one
        for one, *counts in zip(replicas(pool.gateways[0]), before, after, strict=True)
        if counts[1] > counts[0]
    ]
    return replica, result


def command(pool, *words):
    return CliRunner().invoke(saltgate, [*words, *pool.gateways[0].store_options], catch_exceptions=False)


class Load:
    """Streams through every gateway until the block ends."""

    def __init__(self, tenants, streams=6):
        self.endings, self._stopping = [], threading.Event()
        self._threads = ThreadPoolExecutor(streams)
        self._runs = [self._threads.submit(self._run, tenants[seed % 2], seed) for seed in range(streams)]

    def __enter__(self):
        return self.go_on()

    def __exit__(self, *exception):
        self._stopping.set()
        for run in self._runs:
            run.result()

    def go_on(self, requests=12):
        wanted = len(self.endings) + requests
        wait_for(lambda: len(self.endings) >= wanted, seconds=120)
        return self

    @property
    def failures(self):
        return [one for one in self.endings if "saltgate" not in one]

    def _run(self, tenant, seed):
        chance = random.Random(seed)
        while not self._stopping.is_set():
            prompt = chance.choices(range(200), k=80)
            with tenant.stream(prompt=prompt, max_tokens=200, ignore_eos=True) as response:
                text = response.read().decode()
            self.endings.append(events_of(text)[-1] if response.status_code == 200 else response.json())


def test_conversations_stay_with_their_cache_through_either_gateway_and_share_the_replicas(pool):
    tenants, chance = new_tenant(pool), random.Random(1)
    system = chance.choices(range(200), k=200)
    before = requests_by_replica(*pool.gateways)

    def converse(seed):
        own, prompt, missed = random.Random(seed), list(system), []
        for turn in range(5):
            known = len(prompt) // 16 * 16
            prompt += own.choices(range(200), k=60)
            usage = tenants[(seed + turn) % 2].complete(prompt=prompt).json()["usage"]
            missed += [known - usage["prompt_tokens_details"]["cached_tokens"]] if turn else []
        return missed

    with ThreadPoolExecutor(4) as threads:
        assert {count for missed in threads.map(converse, range(32)) for count in missed} == {0}
    taken = [now - then for now, then in zip(requests_by_replica(*pool.gateways), before, strict=True)]
    assert sum(taken) == 160
    assert max(taken) <= 0.65 * 160


def test_the_pool_sells_the_room_of_both_replicas(pool):
    [cache] = pool.gateways[0].admin("GET", "/cache").json()["data"]
    assert cache["pool_tokens"] == cache["sizes"]["disk"] == 2 * 65536


def test_the_doctor_sees_ray_and_its_replicas(pool, tiny_model):
    served = "--model", str(tiny_model), "--served-model-name"
    found = command(pool, "doctor", "--ray-address", pool.cluster.address, *served, MODEL).output
    assert f"ok    replica 1 of {MODEL}: serving, on 127.0.0.1" in found
    assert "kernels" not in found  # they are the nodes'
    found = command(pool, "doctor", "--ray-address", pool.cluster.address, *served, "other").output
    assert f"warn  replica 0 of {MODEL}: these settings do not serve its model" in found
    found = command(pool, "doctor", "--ray-address", f"127.0.0.1:{free_port()}", *served, MODEL).output
    assert "FAIL  ray: cannot reach Ray" in found


def test_a_node_dies_under_load_and_nothing_is_lost_or_billed_that_failed(pool):
    tenants, (first, second) = new_tenant(pool), pool.gateways
    for attempt in range(20):  # the head must live
        text = f"{attempt} is a long preamble. " * 20
        replica, (written, _) = where(pool, lambda text=text: ask_leased(tenants[0], text))
        if (node := processes_of(pool.cluster, replica)[0]) is not pool.cluster.nodes[0]:
            break
    assert written.cache_creation_input_tokens > 300
    earlier = {one["id"] for one in tenants[0].records()}

    with Load(tenants) as load:
        node.kill()
        load.go_on()
    assert (first.is_ready(), second.is_ready()) == (True, True)
    records = [one for one in tenants[0].records() if one["id"] not in earlier]
    failed = [one for one in records if one["status"] != "completed"]
    assert len(records) == len(load.endings)
    assert 0 < len(failed) == len(load.failures) <= 6
    assert {Decimal(one["cost"]) for one in failed} == {0}
    quoted = sum(Decimal(one["saltgate"]["cost"]) for one in load.endings if "saltgate" in one)
    assert sum(Decimal(one["cost"]) for one in records) == quoted

    read, reused = ask_leased(tenants[1], text)
    assert (read.cache_read_input_tokens, read.cache_creation_input_tokens) == (
        written.cache_creation_input_tokens,
        0,
    )
    assert counted(second, "cache_lost_tokens") == read.cache_read_input_tokens - reused > 300

    pool.cluster.add_node(1)
    await_ready(first, second, decode=2)
    before = requests_by_replica(first, second)
    with Load(tenants) as load:
        pass
    assert load.failures == []
    assert all(now > then for now, then in zip(requests_by_replica(first, second), before, strict=True))
    assert command(pool, "reconcile").exit_code == 0


def test_a_request_whose_replica_dies_before_its_first_token_is_served_by_another(pool):
    [tenant, _], first = new_tenant(pool), pool.gateways[0]
    prompt = random.Random(2).choices(range(200), k=300)
    answer = tenant.complete(prompt=prompt, temperature=0).json()
    processes = {one["number"]: processes_of(pool.cluster, one)[1] for one in replicas(first)}
    retries, sent = counted(first, "replica_retries"), sum(requests_by_replica(first))

    def ask():
        asking = thread.submit(tenant.complete, prompt=prompt, temperature=0)
        wait_for(lambda: sum(requests_by_replica(first)) > sent)
        return asking

    for *_, engine in processes.values():  # the request may go to either
        engine.suspend()
    with ThreadPoolExecutor(1) as thread:
        replica, asking = where(pool, ask)
        for process in processes.pop(replica["number"]):
            process.kill()
        for *_, engine in processes.values():
            engine.resume()
    assert asking.result().json()["choices"] == answer["choices"]
    assert counted(first, "replica_retries") == retries + 1
    assert [one["status"] for one in tenant.records()] == ["completed"] * 2
    wait_for(lambda: replicas(first)[replica["number"]]["status"]["port"] != replica["status"]["port"], 120)


def test_a_replica_whose_actor_and_engine_both_freeze_is_replaced(pool):
    replica = replicas(first := pool.gateways[0])[0]
    _, processes = processes_of(pool.cluster, replica)
    for process in processes:
        process.suspend()
    wait_for(lambda: all(map(is_gone, processes)), 120)
    wait_for(lambda: replicas(first)[0]["status"]["port"] != replica["status"]["port"], 120)
    await_ready(*pool.gateways, decode=2)


def test_a_drained_replica_hands_its_leases_on_and_is_replaced_under_load(pool):
    tenants, (first, second) = new_tenant(pool), pool.gateways
    text = "A preamble that moves. " * 20
    holder, (written, _) = where(pool, lambda: ask_leased(tenants[0], text))
    # It is refused while the other replica is not ready, which one late report from its actor can cause.
    wait_for(lambda: command(pool, "replicas", "drain", holder["id"]).exit_code == 0)
    await_ready(first, second, decode=1)
    other, (read, reused) = where(pool, lambda: ask_leased(tenants[1], text))
    assert other["id"] != holder["id"]
    assert reused >= read.cache_read_input_tokens >= written.cache_creation_input_tokens > 300
    assert "No other replica" in command(pool, "replicas", "drain", other["id"]).output
    assert command(pool, "replicas", "resume", holder["id"]).exit_code == 0
    await_ready(first, second, decode=2)

    folders = set(pool.folder.glob("cache/*/*"))
    with Load(tenants, streams=2) as load:
        # One late report can have this refused too.
        wait_for(lambda: first.admin("DELETE", f"/replicas/{holder['id']}").status_code == 202)
        wait_for(lambda: len(replicas(first)) == 1, 60)
        assert len(folders - set(pool.folder.glob("cache/*/*"))) == 1
        first.create("/replicas", model=MODEL)
        await_ready(first, second, decode=2)
        load.go_on()
    assert load.failures == []
    assert ask_leased(tenants[0], text)[1] >= written.cache_creation_input_tokens


def test_serving_goes_on_without_the_head_and_a_new_cluster_gets_the_replicas_back(pool):
    tenants, first = new_tenant(pool), pool.gateways[0]
    [gcs] = [one for one in pool.cluster.nodes[0].processes() if one.name() == "gcs_server"]
    gcs.suspend()
    assert [one.complete().status_code for one in tenants] == [200, 200]
    pool.cluster.kill()
    wait_for(lambda: not first.is_ready())
    assert tenants[0].complete().status_code == 503
    pool.cluster.start_head(2)
    await_ready(*pool.gateways, decode=2)
    assert [one.complete().status_code for one in tenants] == [200, 200]
