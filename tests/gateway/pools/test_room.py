"""A pool's room for leases, with scripted engines whose blocks have four tokens."""

import asyncio

import pytest

from saltgate.engine.errors import NoRoomError
from saltgate.engine.messages import LeaseRoom, RetainedRange, Retention
from saltgate.engine.process import publisher
from saltgate.gateway.errors import ApiError
from tests.support.cluster import eventually
from tests.support.engines import NOW_MS
from tests.support.scripted_pool import PROMPT

HOUR_MS = 3_600_000


@pytest.fixture(params=["current", "stale"])
def reports(request, monkeypatch):
    """Whatever the workers believe of the room, the outcome is the same."""
    monkeypatch.setattr(publisher, "_CHANGE_SECONDS", 0.01 if request.param == "current" else 10**6)

    async def settle(worker):
        if request.param == "current":
            await eventually(lambda: taken_as_seen_by(worker) == taken(worker))

    return settle


def taken(worker):
    return [one.core.tiers.room.blocks_taken() * 4 for one in worker.engines]


def taken_as_seen_by(worker):
    return [one.link.occupancy.room.taken for one in worker.pool._members.by_id.values()]


def deadlines(engine):
    return {(one.until_ms - NOW_MS) // HOUR_MS for one in engine.core.tiers.stored.values()}


async def is_kept(worker, read=0, written=0, *, hours=1, share=1, **options):
    """Sends a prompt that reads a lease up to one offset, and writes on to another."""
    until_ms = NOW_MS + hours * HOUR_MS
    renewed = [RetainedRange(0, read, until_ms)] if read else []
    new = [RetainedRange(read, written, until_ms)] if written else []
    asked = await worker.ask(retention=Retention("a", 0, renewed, new, share), max_tokens=1, **options)
    if isinstance(asked.ending.result(), NoRoomError):
        assert not asked.starts
        return False
    assert asked.tokens.cache_read >= read
    return True


async def test_workers_that_write_at_once_fill_replicas_of_all_sizes_exactly(start, reports):
    worker = await start("decode", "decode", "decode", rooms=(16, 48, 96), others=2)
    assert worker.pool.occupancy.room == LeaseRoom(160, 0, 96)
    workers = [worker, *worker.others] * 5
    writes = [is_kept(one, written=16, salt=bytes([index])) for index, one in enumerate(workers)]
    assert sum(await asyncio.gather(*writes)) == 10
    assert [len(one.core.tiers.stored) * 4 for one in worker.engines] == [16, 48, 96]


async def test_a_lease_that_no_one_replica_has_room_for_is_refused_whole(start, reports):
    worker = await start("decode", "decode", rooms=(32, 32))
    assert not await is_kept(worker, written=36)
    assert (taken(worker), [one.computed for one in worker.engines]) == ([0, 0], [0, 0])
    assert await is_kept(worker, written=32)


async def test_a_conversation_moves_on_from_a_full_replica_if_another_can_keep_all_of_it(start, reports):
    worker = await start("decode", "decode", rooms=(24, 40))
    worker.drain(1)
    assert await is_kept(worker, written=24)
    worker.drain()
    await reports(worker)
    assert not await is_kept(worker, 24, 44)
    assert await is_kept(worker, 24, 40, hours=2, share=0)
    assert (taken(worker), *map(deadlines, worker.engines)) == ([24, 40], {1}, {2})


@pytest.mark.parametrize(("room", "share", "copied"), [(80, 0.5, 40), (80, 0.4, 0), (36, 2, 0)])
async def test_a_popular_lease_is_copied_only_into_free_room_within_its_tenants_share(
    start, reports, room, share, copied
):
    worker = await start("decode", "decode", rooms=(40, room))
    worker.drain(1)
    await is_kept(worker, written=40)
    worker.drain()
    await reports(worker)
    for hours in range(2, 8):
        assert await is_kept(worker, 40, hours=hours, share=share)
        assert {hours} in map(deadlines, worker.engines)
    assert taken(worker) == [40, copied]


async def test_a_draining_replica_goes_on_keeping_what_no_other_has_room_for(start, reports):
    worker = await start("decode", "decode", rooms=(40, 40))
    for number, salt in ((1, b"a"), (0, b"b")):
        worker.drain(number)
        assert await is_kept(worker, written=40, salt=salt)
    await reports(worker)
    for hours in (2, 3):
        assert await is_kept(worker, 40, hours=hours)
        assert (taken(worker), *map(deadlines, worker.engines)) == ([40, 40], {hours}, {1})
    assert worker.pool.occupancy.room.size == 40


async def test_a_dead_replicas_lease_is_served_and_pushes_out_no_other(start, reports):
    worker = await start("decode", "decode", rooms=(40, 40))
    for number, salt in ((0, b"b"), (1, b"a")):
        worker.drain(number)
        await is_kept(worker, written=40, salt=salt)
    worker.drain()
    await reports(worker)
    worker.engines[0].kill()
    await eventually(lambda: worker.pool.occupancy.room.size == 40)
    lost = await worker.ask(retention=Retention("a", 0, [RetainedRange(0, 40, NOW_MS + HOUR_MS)]))
    assert (lost.tokens.cache_read, lost.tokens.output, taken(worker)[1]) == (0, 9, 40)
    assert await is_kept(worker, 40, salt=b"b")


async def test_only_prefill_replicas_sell_room_while_there_are_any(start, reports):
    worker = await start("decode", "prefill", "prefill", rooms=(400, 40, 40))
    assert worker.pool.occupancy.room.size == 80
    kept = [await is_kept(worker, written=40, salt=salt) for salt in (b"a", b"b", b"c")]
    assert (kept, taken(worker)) == ([True, True, False], [0, 40, 40])
    worker.drain(1, 2)
    assert await is_kept(worker, written=40, salt=b"c")
    assert (worker.pool.occupancy.room.size, taken(worker)) == (400, [40, 40, 40])


@pytest.mark.parametrize(("room", "fails"), [(40, False), (36, True)])
async def test_a_write_that_has_begun_is_retried_only_where_it_fits(start, room, fails):
    worker = await start("decode", "decode", rooms=(40, room))
    worker.drain(1)
    worker.engines[0].steps_left = 1
    asked = worker.ask(PROMPT, retention=Retention("a", 0, new=[RetainedRange(0, 40, NOW_MS + HOUR_MS)]))
    await eventually(lambda: asked.starts)
    worker.drain()
    worker.engines[0].kill()
    assert isinstance((await asked).ending.result(), ApiError) == fails
    assert taken(worker)[1] == (0 if fails else 40)


async def test_a_replica_that_only_saw_a_prefix_makes_no_copy_past_the_share(start):
    worker = await start("decode", "decode", rooms=(80, 80))
    worker.drain(0)
    await worker.ask(PROMPT[:37], max_tokens=1)
    worker.drain(1)
    assert await is_kept(worker, written=48)
    worker.drain()
    assert await is_kept(worker, 36, prompt=PROMPT[:37], hours=2, share=0.1)
    assert (taken(worker), max(deadlines(worker.engines[0]))) == ([48, 0], 2)


async def test_a_pool_with_no_replica_ready_has_no_room_and_blames_no_disk(start):
    worker = await start("decode", rooms=(40,))
    worker.drain(0)
    assert (worker.pool.occupancy.room, worker.pool.occupancy.takes_writes) == (LeaseRoom(), True)
