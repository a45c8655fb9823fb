"""Engines tell workers their load, and are never asked for it."""

import asyncio
import socket
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from saltgate.engine import messages
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.distributed.framing import frame
from saltgate.engine.messages import Endpoint, ModelInfo, Occupancy, Subscribe, TierTokens
from saltgate.engine.process import publisher
from saltgate.engine.process.publisher import Publisher
from saltgate.engine.process.server import EngineServer
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.backends.pool import members
from tests.support.cluster import eventually
from tests.support.engines import ScriptedEngine


def test_many_workers_share_one_report_which_is_sent_when_it_changes_and_a_few_at_a_time():
    engine, sent, latest, behind = SimpleNamespace(now=0, requests=0, measured=0), Counter(), {}, set()

    def measure():
        engine.measured += 1
        return Occupancy(requests=engine.requests)

    def offer(worker, report):
        if worker not in behind:
            sent[worker], latest[worker] = sent[worker] + 1, report
        return worker not in behind

    def run(seconds, change=0):
        """The measurements, and the most reports to one worker, in steps of 1/64 s."""
        sent.clear()
        engine.measured = 0
        for _ in range(int(seconds * 64)):
            before = sent.total()
            reporter.poll()
            assert sent.total() - before <= 32
            engine.now, engine.requests = engine.now + 1 / 64, engine.requests + change
        return engine.measured, max(sent.values(), default=0)

    reporter = Publisher(measure, offer, lambda: engine.now)
    for worker in range(240):
        reporter.subscribe(worker)
    assert (len(latest), run(8), len(sent)) == (240, (16, 4), 240)
    behind.add(0)
    reporter.forget(1)
    assert (run(8.5, change=1), len(sent)) == ((17, 17), 238)
    behind.clear()
    run(0.5)
    assert {latest[one] for one in range(240) if one != 1} == {frame(Occupancy(requests=engine.requests))}


def test_every_worker_hears_from_an_engine_after_each_of_its_slow_steps():
    now, heard = 0, set()
    reporter = Publisher(Occupancy, lambda worker, _: heard.add(worker) or True, lambda: now)
    for worker in range(240):
        reporter.subscribe(worker)
    for _ in range(3):
        now += 9
        heard.clear()
        reporter.poll()
        assert len(heard) == 240


def test_a_worker_that_reads_nothing_has_at_most_one_report_waiting(tiny_model, monkeypatch):
    monkeypatch.setattr(publisher, "_CHANGE_SECONDS", 1e-9)
    monkeypatch.setattr(publisher, "REPEAT_SECONDS", 0)
    core = ScriptedEngine(Tokenizer(Checkpoint(tiny_model)), lambda _: 1)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as worker:
        server = EngineServer(core, Path(folder, "0"))
        worker.connect(f"{folder}/0")
        worker.sendall(frame(Subscribe()))
        server._exchange()
        [client] = server._publisher._sent
        client.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        for _ in range(500):
            server._publisher.poll()
        assert 0 < len(client.outgoing) <= len(frame(core.occupancy()))
    server._exchange()
    assert not server._publisher._sent


async def test_a_worker_sees_the_requests_of_another(start, monkeypatch):
    monkeypatch.setattr(publisher, "_CHANGE_SECONDS", 0.01)
    worker = await start("decode", others=1)
    links = [one.pool._members.connected()[0].link for one in (worker, *worker.others)]
    worker.engines[0].may_step.clear()
    asked = [worker.ask(), worker.ask(), worker.others[0].ask()]
    await eventually(lambda: [one.requests for one in links] == [3, 3])
    worker.engines[0].may_step.set()
    for one in asked:
        await one
    await eventually(lambda: [one.requests for one in links] == [0, 0])


async def test_an_idle_replica_stays_connected_and_a_frozen_one_does_not(start, monkeypatch):
    for module in (publisher, messages):
        monkeypatch.setattr(module, "REPEAT_SECONDS", 0.02)
    monkeypatch.setattr(publisher, "_CHANGE_SECONDS", 0.01)
    worker, thawed, heard = await start("decode"), threading.Event(), []
    [engine], [member] = worker.engines, worker.pool._members.connected()
    member.link._on_change = lambda: heard.append(member.link.is_ready)
    await eventually(lambda: len(heard) > 5)
    assert all(heard)
    member.link.info = replace(member.link.info, longest_step_seconds=0.2)
    step, count = engine.core.step, len(heard)
    await eventually(lambda: len(heard) > count)
    engine.core.step = lambda: thawed.wait() and step()
    try:
        await eventually(lambda: not member.link.is_ready)
    finally:
        thawed.set()
    await eventually(lambda: member.link.is_ready)


@pytest.mark.parametrize("version", [1, 2])
async def test_a_replica_from_before_subscriptions_is_sent_nothing_and_is_logged_once(version):
    received = []

    async def greet(reader, writer):
        writer.write(b"saltgate engine %d\n" % version)
        received.append(await reader.read())
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1") as replica:
        connect = partial(members._connect, Endpoint(*replica.sockets[0].getsockname()), b"key")
        link = EngineLink(connect, ModelInfo(64, 256, "", 4, TierTokens(0, 0, 0)))
        with capture_logs() as logs:
            running = asyncio.create_task(link.run())
            await eventually(lambda: len(received) > 1)
            running.cancel()
    assert (set(received), link.is_ready) == ({b""}, False)
    assert ["another release" in one["event"] for one in logs] == [True]
