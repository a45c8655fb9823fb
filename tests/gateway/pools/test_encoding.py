"""Embedding requests through a link to an engine process, and through a pool of scripted engines."""

import asyncio
import socket
import tempfile
import threading
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psutil
import pytest

from harness.encoders import write_embedder
from saltgate.billing.pools.schemas import Replica, ReplicaStatus
from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed.handshake import PeerListener
from saltgate.engine.messages import Allowance, Encoded, Failed, Finished
from saltgate.engine.process.server import PoolingServer
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.link import EngineLink, Lost
from saltgate.gateway.backends.pool.replica_pool import ReplicaPool
from saltgate.gateway.backends.routing.directory import MemoryDirectory
from saltgate.gateway.config import PoolConfig
from saltgate.gateway.jobs import running
from tests.support.cluster import eventually
from tests.support.pooling import INFO, ScriptedPooling, encode, rows_of

KEY = b"the pool's key"


class Engine(PoolingServer):
    """It dies once it has taken so many `steps`."""

    def __init__(self, path, steps):
        self.core, self.steps = ScriptedPooling(), steps
        network = socket.create_server(("127.0.0.1", 0))
        self.status = ReplicaStatus("ready", "", *network.getsockname())
        super().__init__(self.core, path, PeerListener(network, KEY))
        self._network = network
        threading.Thread(target=self._serve, daemon=True).start()

    def _pause(self):
        if len(self.core.steps) >= self.steps:
            raise SystemExit
        return super()._pause()

    def _serve(self):
        with suppress(SystemExit):
            self.serve_forever()
        for one in (self._network, *(key.fileobj for key in self._selector.get_map().values())):
            if isinstance(one, socket.socket):
                one.close()


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory() as name:  # a short path
        yield Path(name)


def new_control():
    return JobControl(Allowance(0, True))


async def events_of(client, request):
    return [event async for event in client.encode(request, new_control())]


@pytest.mark.parametrize(("steps", "is_served"), [(3, True), (2, False)])
async def test_one_other_replica_does_what_a_lost_one_left(sockets, steps, is_served):
    engines, now = [Engine(sockets / str(one), steps) for one in range(3)], datetime.now(UTC)
    pool = ReplicaPool("m", PoolConfig(), INFO, KEY, MemoryDirectory())
    replicas = [
        Replica(f"rep_{at}", "m", at, "decode", "serving", one.status, None, now)
        for at, one in enumerate(engines)
    ]
    async with running([pool.run]):
        pool.follow(replicas)
        await eventually(lambda: len(pool._members.connected()) == 3)
        events = await events_of(pool, encode("r", [[one] * 50 for one in range(10)]))
    assert sum(bool(one.core.steps) for one in engines) == 2
    for engine in engines:
        engine.steps = 0
    if is_served:
        assert rows_of(events, "r") == [[one, 50] for one in range(10)]
        assert events[-1] == Finished("r", 0, 500, 0, aborted=False)
    else:
        assert isinstance(events[-1], Lost)


async def test_an_engine_process_aborts_refuses_and_comes_back(sockets, tmp_path):
    config = EngineConfig(model=str(write_embedder(tmp_path)), threads=1, max_num_batched_tokens=128)
    bulk, query = encode("bulk", [[5] * 128] * 20_000), encode("query", [[0, 5, 2]])
    with (supervisor := EngineSupervisor(config, sockets / "0")) as info:
        link = EngineLink(partial(asyncio.open_unix_connection, sockets / "0"), info)
        async with running([link.run]):
            await eventually(lambda: link.is_ready)
            stream = link.encode(bulk, control := new_control())
            events = [await anext(stream)]
            first = rows_of(await events_of(link, query), "query")
            control.abort()
            events += [event async for event in stream]
            tokens = 128 * sum(one.count for one in events if isinstance(one, Encoded))
            assert events[-1] == Finished("bulk", 0, tokens, 0, aborted=True)
            assert [type(one) for one in await events_of(link, encode("long", [[5] * 129]))] == [Failed]

            await anext(stream := link.encode(bulk, new_control()))
            psutil.Process(supervisor._process._process.pid).kill()
            assert isinstance([event async for event in stream][-1], Lost)
            await eventually(lambda: link.is_ready, 120)
            assert rows_of(await events_of(link, query), "query") == first
