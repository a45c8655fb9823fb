"""A pool of scripted engines on real sockets. Their model checks every KV slot and state that it reads."""

import asyncio
import random
import socket
import tempfile
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from saltgate.billing.pools.schemas import Replica, ReplicaStatus
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine import SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.distributed import handshake
from saltgate.engine.distributed.handshake import PeerListener
from saltgate.engine.messages import Allowance, Endpoint, RetainedRange, Retention
from saltgate.engine.process.server import EngineServer
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.engine import EngineBackend
from saltgate.gateway.backends.interface import Job, JobOutput, JobStarted, Rendered
from saltgate.gateway.backends.pool.replica_pool import ReplicaPool
from saltgate.gateway.backends.routing.directory import MemoryDirectory
from saltgate.gateway.config import PoolConfig
from saltgate.gateway.errors import ApiError
from saltgate.gateway.leases.charge import BilledPrompt
from saltgate.gateway.models.member import Member
from saltgate.gateway.status.loads import combined, loads_of
from tests.support.cluster import eventually
from tests.support.engines import KINDS, ScriptedEngine

KEY = b"the pool's key"
PROMPT = random.Random(0).choices(range(200), k=50)

_ids = count()


class Engine(EngineServer):
    """While `may_step` is clear, it answers questions and computes nothing."""

    def __init__(self, core, folder):
        self.core, self.may_step, self._is_dead = core, threading.Event(), False
        self.may_step.set()
        self.steps_left, step = None, core.step
        core.step = lambda: step() if self._may_step() else time.sleep(0.002) or []
        self._network = socket.create_server(("127.0.0.1", 0))
        self.endpoint = Endpoint(*self._network.getsockname())
        super().__init__(core, folder / f"{next(_ids)}", PeerListener(self._network, KEY))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def computed(self):
        return sum(self.core.model.step_sizes)

    def kill(self):
        self._is_dead = True
        self._thread.join()

    def _may_step(self):
        return self.may_step.is_set() and (
            self.steps_left is None or len(self.core.model.step_sizes) < self.steps_left
        )

    def _pause(self):
        if self._is_dead:
            raise SystemExit
        return min(0.01, super()._pause())

    def _serve(self):
        with suppress(SystemExit):
            self.serve_forever()
        for key in self._selector.get_map().values():
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()


class Asked:
    def __init__(self, backend, prompt, salt=b"a", max_tokens=9, allowance=None, retention=None):
        self.starts, self.text = [], ""
        self.control = JobControl(allowance or Allowance(max_tokens, True))
        job = Job(
            request_id=str(next(_ids)),
            rendered=Rendered(prompt, len(prompt)),
            sampling=SamplingParams(max_tokens=max_tokens),
            salt=salt,
            control=self.control,
            retention=retention,
        )
        self.ending = asyncio.create_task(self._read(backend.execute(job), len(prompt)))

    async def _read(self, events, length):
        try:
            async for event in events:
                if isinstance(event, JobStarted):
                    self.starts.append(Tokens(length - event.reused_tokens, event.reused_tokens))
                elif isinstance(event, JobOutput):
                    self.text += event.output.text
        except ApiError as error:
            return error
        return event

    def __await__(self):
        yield from asyncio.wait_for(self.ending, 30).__await__()
        return self

    @property
    def tokens(self):
        return BilledPrompt.as_reported(self.ending.result()).tokens


@pytest.fixture
async def start(tiny_model):
    tokenizer, engines, tasks = Tokenizer(Checkpoint(tiny_model)), [], []

    async def start(*roles, kind="dense", identities=(), **config):
        own = []
        for identity in identities or [b"same"] * len(roles):
            core = ScriptedEngine(
                tokenizer, _next_token, blocks=64, budget=16, identity=identity, **KINDS[kind]
            )
            own.append(Engine(core, folder))
        config = PoolConfig(**{"prefill_min_tokens": 20} | config)
        pool = ReplicaPool("m", config, own[0].core.info, KEY, directory := MemoryDirectory())
        backend = EngineBackend(pool, tokenizer)
        replicas = [
            Replica(
                f"rep_{number}",
                "m",
                number,
                role,
                "serving",
                ReplicaStatus("ready", "", *one.endpoint),
                None,
                now,
            )
            for number, (role, one) in enumerate(zip(roles, own, strict=True))
        ]
        engines.extend(own)
        tasks.append(asyncio.create_task(backend.run()))
        pool.follow(replicas)
        await eventually(lambda: len(pool._members.connected()) == len(roles))

        def drain(number):
            pool.follow([replace(one, state="draining") if one.number == number else one for one in replicas])

        def ask(prompt=PROMPT, **options):
            return Asked(backend, prompt, **options)

        return SimpleNamespace(ask=ask, engines=own, drain=drain, directory=directory, backend=backend)

    now = datetime.now(UTC)
    with tempfile.TemporaryDirectory() as name:  # a short path, for the sockets
        folder = Path(name)
        yield start
        for engine in engines:
            if not engine._is_dead:
                await eventually(lambda engine=engine: engine.core.holds_nothing)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for engine in engines:
            engine.kill()


def _next_token(sequence):
    return ord("a") + sum(sequence.tokens) % 26


def lease(engine, stop, *, is_new):
    keeps = [RetainedRange(first, stop, engine.core.now_ms + 10**12) for first in (0, stop)]
    return Retention("a", 0, *(([], keeps) if is_new else (keeps, [])))


async def converse(pool, leases=False):
    prompt, turns = list(PROMPT), []
    for turn, added in enumerate((30, 3, 25, 0)):
        retention = lease(pool.engines[0], 40, is_new=not turn) if leases else None
        asked = await pool.ask(prompt, retention=retention)
        turns.append((asked.text, asked.starts, asked.tokens))
        prompt += [*asked.text.encode(), *range(added)]
    return turns


@pytest.mark.parametrize("leases", [False, True])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_split_gives_the_replies_and_counts_of_one_engine(start, kind, leases):
    alone, split = await start("decode", kind=kind), await start("decode", "prefill", kind=kind)
    turns = await converse(split, leases)
    assert turns == await converse(alone, leases)
    assert turns[0][2] == Tokens(50, 0, output=9)
    decoder, prefiller = split.engines
    assert decoder.computed < alone.engines[0].computed - 90
    assert (bool(decoder.core.tiers.stored), bool(prefiller.core.tiers.stored)) == (False, leases)


async def test_a_short_prompt_skips_the_prefill_pool(start):
    pool = await start("decode", "prefill")
    assert (await pool.ask(PROMPT[:19])).tokens == Tokens(19, 0, output=9)
    assert pool.engines[1].computed == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["late", "cut off", "other weights", "dead"])
async def test_the_decoder_computes_what_does_not_arrive(start, kind, fault):
    expected = await (await start("decode", kind=kind)).ask()
    identities = (b"old", b"new") if fault == "other weights" else ()
    pool = await start("decode", "prefill", kind=kind, identities=identities, transfer_deadline_ms=300)
    decoder, prefiller = pool.engines
    transfers, let_go = prefiller.core.tiers.transfers, threading.Event()
    contents = transfers._contents
    if fault == "late":
        transfers._contents = lambda pages: let_go.wait() and contents(pages)
    elif fault == "cut off":
        transfers._contents = lambda pages: contents(pages[:3])
    elif fault == "dead":
        prefiller.steps_left = 1
    asked = pool.ask()
    if fault == "dead":
        await eventually(lambda: asked.starts)
        prefiller.kill()
    await asked
    let_go.set()
    assert (asked.text, asked.starts, asked.tokens) == (
        expected.text,
        [Tokens(50, 0)],
        Tokens(50, 0, output=9),
    )
    assert decoder.computed >= 50 - 12 * (fault == "cut off")


async def test_a_client_that_leaves_during_prefill_pays_for_what_was_computed(start):
    pool = await start("decode", "prefill")
    pool.engines[1].steps_left = 2
    asked = pool.ask()
    await eventually(lambda: pool.engines[1].computed == 32)
    asked.control.abort()
    assert ((await asked).tokens, asked.ending.result().aborted) == (Tokens(32, 0), True)
    at_once = pool.ask(salt=b"b")
    at_once.control.abort()
    assert ((await at_once).tokens, pool.engines[0].computed) == (Tokens(), 0)


async def test_an_allowance_that_grows_during_prefill_reaches_the_decoder(start):
    pool = await start("decode", "prefill")
    pool.engines[1].steps_left = 1
    asked = pool.ask(allowance=Allowance(2, False))
    await eventually(lambda: asked.starts)
    asked.control.allow(Allowance(7, True))
    pool.engines[1].steps_left = None
    assert (await asked).tokens.output == 7


async def test_a_retry_keeps_the_split_that_the_client_was_told(start):
    pool = await start("decode", "decode")
    await pool.ask(PROMPT[:17], max_tokens=1)
    [holder] = [one for one in pool.engines if one.computed]
    holder.steps_left = len(holder.core.model.step_sizes) + 1
    asked = pool.ask()
    await eventually(lambda: asked.starts)
    holder.kill()
    assert ((await asked).starts, asked.tokens) == ([Tokens(34, 16)], Tokens(34, 16, output=9))


@pytest.mark.parametrize(("replicas", "steps"), [(2, 5), (3, 1), (1, 1)])
async def test_no_retry_after_a_token_or_a_second_death_or_with_nowhere_to_go(start, replicas, steps):
    pool = await start(*["decode"] * replicas)
    for engine in pool.engines:
        engine.steps_left = steps
    asked, alive = pool.ask(), list(pool.engines)
    while not asked.ending.done():
        for engine in [one for one in alive if len(one.core.model.step_sizes) == steps]:
            engine.kill()
            alive.remove(engine)
        await asyncio.sleep(0.01)
    assert isinstance(asked.ending.result(), ApiError)
    assert [one.computed for one in alive] == [0] * (replicas > 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("forgets", [False, True])
async def test_a_lease_follows_its_reader_even_from_ram_and_without_the_directory(start, kind, forgets):
    pool = await start("decode", "decode", kind=kind)
    holder, other = pool.engines
    await pool.ask(retention=lease(holder, 40, is_new=True))
    pool.drain(1)
    for salt in (b"x", b"y"):
        await pool.ask([7] * 240, salt=salt)
    pool.drain(0)
    if forgets:
        await pool.directory.close()
    assert (await pool.ask(salt=b"b")).tokens.cache_read == 0
    reused = (await pool.ask(retention=lease(holder, 40, is_new=False))).tokens.cache_read
    assert reused == (0 if kind == "window" else 40)  # only by computing does it get every window to keep
    assert other.core.tiers.stored.keys() == holder.core.tiers.stored.keys()


async def test_a_replica_that_has_lost_a_lease_gets_it_from_another(start):
    pool = await start("decode", "decode")
    for number in (1, 0):
        pool.drain(number)
        await pool.ask(retention=lease(pool.engines[0], 40, is_new=bool(number)))
    pool.engines[1].core.now_ms += 10**13
    await eventually(lambda: not pool.engines[1].core.tiers.stored)
    await pool.ask([7] * 247, salt=b"x")
    assert (await pool.ask(retention=lease(pool.engines[1], 40, is_new=False))).tokens.cache_read == 40


async def test_an_engine_answers_nobody_without_the_key(start):
    pool = await start("decode")
    endpoint = pool.engines[0].endpoint
    with socket.create_connection(endpoint) as silent, socket.create_connection(endpoint) as noisy:
        noisy.sendall(b"GET / HTTP/1.1\r\n" * 10)
        with pytest.raises(ConnectionError):
            handshake.call(endpoint, b"another key", time.monotonic() + 5)
        assert (await pool.ask()).tokens.output == 9
        assert b"scripted" not in silent.recv(1000) + noisy.recv(1000)


async def test_each_replica_has_a_load_of_its_own_which_two_workers_count_once(start):
    pool = await start("decode", "decode", "decode")
    member = Member("engine", pool.backend)
    model = SimpleNamespace(name="m", members=[member], absent={}, health={"engine": member.health})

    def loads():
        return combined([*loads_of(model, "one host"), *loads_of(model, "another")])

    pool.drain(1)
    pool.engines[2].kill()
    pool.engines[0].may_step.clear()
    await eventually(lambda: loads()[2].state == "down")
    asked = [pool.ask(), pool.ask()]
    await eventually(lambda: loads()[0].waiting == 2)
    expected = [(0, "ready", 2), (1, "draining", 0), (2, "down", None)]
    assert [(one.replica, one.state, one.waiting) for one in loads()] == expected
    pool.engines[0].may_step.set()
    for one in asked:
        await one
    await eventually(lambda: loads()[0].output_tokens_per_second and loads()[0].prompt_tokens_per_second)
    assert loads()[1].output_tokens_per_second == 0
