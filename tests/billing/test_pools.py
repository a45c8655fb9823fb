from datetime import timedelta

import pytest

from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.pools import repository, rollout, service
from saltgate.billing.pools.schemas import NewReplica, ReplicaStatus, StoredPool

PATIENCE = timedelta(seconds=30)


async def configure(books, decode, prefill=0, **settings):
    await books.do(service.configure_pool, StoredPool("m", settings, {"decode": decode, "prefill": prefill}))


async def listed(books):
    return sorted(await books.do(repository.configured_replicas), key=lambda one: one.number)


async def states(books):
    return [(one.role, one.state) for one in await listed(books)]


async def see(books, replica, phase, requests=0):
    address = (None, None) if phase == "waiting" else ("127.0.0.1", 1)
    await books.do(repository.note_status, replica, ReplicaStatus(phase, "", *address, requests), None)


async def restart(books, without_room=()):
    """Returns the replicas whose turn it was."""
    await books.do(rollout.begin_restarts, "m", without_room)
    await books.do(rollout.begin_restarts, "m", without_room)  # as another gateway would
    stopping = [one for one in await listed(books) if one.stopping_since]
    for replica in stopping * 2:
        await books.do(rollout.note_stopped, replica)
    return [one for one in await listed(books) if one.id in {one.id for one in stopping}]


async def test_a_count_applies_when_it_changes_and_a_restart_undoes_nothing(books):
    await configure(books, 2)
    await books.do(service.add_replica, NewReplica("m"))
    await books.do(service.drain_replica, (await listed(books))[0].id)
    await configure(books, 2, 1)
    serving = ("decode", "serving")
    assert await states(books) == [("decode", "draining"), serving, serving, ("prefill", "serving")]
    await configure(books, 1)
    assert await states(books) == [
        ("decode", "leaving"),
        serving,
        ("decode", "leaving"),
        ("prefill", "leaving"),
    ]
    await books.do(service.remove_replica, (await listed(books))[1].id)
    await configure(books, 1)
    assert (await states(books))[-1] == serving


async def test_a_pool_that_was_emptied_starts_afresh(books):
    await configure(books, 1, 1)
    decoder, prefiller = await listed(books)
    await books.do(service.remove_replica, prefiller.id)
    await configure(books, 1, 1)
    assert len(await listed(books)) == 2
    await books.do(service.remove_replica, decoder.id)
    await configure(books, 1, 1)
    assert (await states(books))[2:] == [("decode", "serving"), ("prefill", "serving")]


async def test_a_lower_count_keeps_the_replica_that_is_ready(books):
    await configure(books, 2)
    await see(books, (await listed(books))[1], "ready")
    await configure(books, 1)
    assert await states(books) == [("decode", "leaving"), ("decode", "serving")]


async def test_prefill_replicas_get_only_the_room_that_decode_replicas_leave(books):
    await configure(books, 1, 2)
    decoder, running, unplaced = await listed(books)
    await see(books, running, "ready")
    assert rollout.deferred_prefill_replicas(await listed(books)) == {unplaced.id}
    await see(books, decoder, "loading")
    assert rollout.deferred_prefill_replicas(await listed(books)) == set()
    await books.do(lambda tx: repository.change(tx, decoder.id, stopping_since=tx.now))
    assert rollout.deferred_prefill_replicas(await listed(books)) == {unplaced.id}


async def test_refusals_name_their_cause(books):
    await configure(books, 2)
    first, second = await listed(books)
    await see(books, first, "ready")
    for change in (service.drain_replica, service.remove_replica):
        with pytest.raises(ConflictError, match="No other replica of m is ready"):
            await books.do(change, first.id)
    assert (await books.do(lambda tx: service.remove_replica(tx, first.id, force=True))).state == "leaving"
    with pytest.raises(ConflictError, match="being removed"):
        await books.do(service.resume_replica, first.id)
    for name in ("other", "m\0"):
        with pytest.raises(InvalidInputError, match="Models with replicas: m"):
            await books.do(service.add_replica, NewReplica(name))
    assert (await listed(books))[1] == second


async def test_new_settings_reach_one_replica_at_a_time_and_stop_at_a_failure(books):
    await configure(books, 3, size=1)
    for replica in await listed(books):
        await see(books, replica, "ready")
    assert await restart(books) == []
    await configure(books, 3, size=0)
    [first] = await restart(books)
    await see(books, first, "failed")
    assert await restart(books) == []
    await configure(books, 3, size=2)
    order = []
    while restarted := await restart(books):
        [replica] = restarted
        order.append(replica.number)
        await see(books, replica, "ready")
    assert (order[0], sorted(order)) == (first.number, [0, 1, 2])
    assert [one.settings for one in await listed(books)] == [{"size": 2}] * 3


async def test_outdated_replicas_make_room_but_only_one_for_settings_that_fit_nowhere(books):
    await configure(books, 3, threads=2)
    for replica in await listed(books):
        await see(books, replica, "ready")
    await configure(books, 5, threads=1)
    added, everyone = (await listed(books))[3:], [one.id for one in await listed(books)]
    assert await restart(books) == []  # they may be about to load
    [_] = await restart(books, [one.id for one in added])
    assert await restart(books, everyone) == []
    await see(books, added[0], "ready")
    [_] = await restart(books, everyone)


async def test_a_replica_stops_when_it_is_idle_or_out_of_time(books):
    await configure(books, 2)
    for replica, requests in zip(await listed(books), (0, 1), strict=True):
        await see(books, replica, "loading", requests)
        await books.do(service.remove_replica, replica.id)
    leaving = await listed(books)
    assert [
        [rollout.has_drained(one, books.now + timedelta(seconds=seconds), PATIENCE) for one in leaving]
        for seconds in (1, 3, 33)
    ] == [[False, False], [True, False], [True, True]]
    await books.do(rollout.note_stopped, leaving[0])
    assert await listed(books) == leaving[1:]
