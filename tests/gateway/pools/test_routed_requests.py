"""Requests through a pool of scripted engines."""

import asyncio
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.distributed import handshake
from saltgate.engine.messages import Allowance
from saltgate.gateway.errors import ApiError
from saltgate.gateway.models.member import Member
from saltgate.gateway.status.loads import combined, loads_of
from tests.support.cluster import eventually
from tests.support.engines import KINDS
from tests.support.scripted_pool import PROMPT, lease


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


async def test_a_pool_of_one_reads_no_directory_but_leaves_its_leases_there(start, monkeypatch):
    pool = await start("decode")
    with monkeypatch.context() as patch:
        patch.setattr(pool.directory, "holders", None)
        await pool.ask(retention=(retention := lease(pool.engines[0], 36, is_new=True)))
    cached = await pool.pool._members.look_up([*PROMPT[:36], 0], b"a", [], retention.new)
    assert cached[0].tokens == 36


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
