"""An engine as the judge of its own room for leases. Blocks have four tokens."""

import random
from contextlib import suppress

import pytest

from saltgate.engine import SamplingParams
from saltgate.engine.errors import NoRoomError
from saltgate.engine.messages import Generate, LeaseRoom, RetainedRange, Retention
from tests.support.engines import KINDS, ScriptedEngine


@pytest.fixture
def start(tokenizer, tmp_path):
    return lambda **settings: ScriptedEngine(tokenizer, lambda _: 1, folder=tmp_path / "m", **settings)


def submit(engine, name, prompt, read=0, owner="a", epoch=0, **options):
    """Has the engine keep all but the prompt's last token for a minute, and a snapshot there."""
    stop, until_ms = len(prompt) - 1, engine.now_ms + 60_000
    renewed, new = (
        [RetainedRange(first, last, until_ms), RetainedRange(last, last, until_ms)] if first < last else []
        for first, last in ((0, read), (read, stop))
    )
    retention, salt = Retention(owner, epoch, renewed, new, **options), f"{owner}{epoch}".encode()
    engine.add(Generate(name, prompt, SamplingParams(max_tokens=2), salt, retention=retention))


def test_room_is_taken_from_a_requests_arrival_until_its_blocks_expire_even_across_a_restart(start):
    engine = start(room=40)
    for name, end in (("one", 1), ("other", 2)):
        submit(engine, name, [0] * 16 + [end] * 9)
    assert engine.occupancy().room == LeaseRoom(40, 32, 8)
    with pytest.raises(NoRoomError):
        submit(engine, "long", [3] * 13)
    engine.abort("one")
    submit(engine, "long", [3] * 13)
    engine.run_to_end()
    engine.settle()
    assert engine.occupancy().room == LeaseRoom(40, 36, 4)

    smaller = start(room=20)
    submit(smaller, "read", [3] * 13, read=12, copies="required")
    assert smaller.run_to_end()[-1].reused_tokens == 12
    assert smaller.occupancy().room == LeaseRoom(20, 36, 0)
    smaller.now_ms += 120_000
    smaller.settle()
    assert smaller.occupancy().room == LeaseRoom(20, 0, 20)


def test_spare_copies_that_are_still_to_be_made_count_in_their_owners_share(start):
    engine = start(room=40)
    submit(engine, "another's", [0] * 17, owner="b")
    submit(engine, "first", [1] * 13, read=12, share=0.5, copies="spare")
    with pytest.raises(NoRoomError):
        submit(engine, "second", [2] * 13, read=12, share=0.5, copies="spare")
    submit(engine, "second", [2] * 13, read=12, share=0.5, copies="required")


@pytest.mark.parametrize("kind", KINDS)
def test_whatever_happens_it_stores_no_more_than_its_room_and_gives_all_of_it_back(start, kind):
    engine, chance, epoch, refused = start(room=64, budget=8, **KINDS[kind]), random.Random(1), 0, 0
    tiers = engine.tiers
    for name in map(str, range(150)):
        prompt = [one for _ in range(chance.randint(1, 5)) for one in [chance.randrange(2)] * 4] + [9]
        copies = chance.choice(["optional", "required", "spare"])
        refused += 1
        with suppress(NoRoomError):
            submit(engine, name, prompt, chance.randrange(0, len(prompt), 4), epoch=epoch, copies=copies)
            refused -= 1
        for _ in range(chance.randrange(4)):
            engine.step()
        engine.now_ms += chance.choice([0, 0, 9000])
        if chance.random() < 0.2:
            engine.abort(name)
        if chance.random() < 0.03:
            engine.purge({"a": (epoch := epoch + 1)})
        assert len(tiers.stored.keys() | tiers.room.wanted.keys()) == tiers.room.blocks_taken() <= 16
    while engine.request_count:
        engine.step()
    engine.now_ms += 10**7
    engine.settle()
    assert (10 < refused < 140, tiers.room.blocks_taken(), tiers.room._bytes_by_partition) == (True, 0, {})


def test_with_a_full_disk_it_takes_no_write_whatever_the_worker_last_heard(start):
    engine = start(room=400)
    submit(engine, "kept", [0] * 17)
    engine.run_to_end()
    engine.settle()
    engine.tiers.measured(spare_bytes=0)
    for options in ({}, {"read": 16, "copies": "required"}):
        with pytest.raises(NoRoomError):
            submit(engine, "refused", [1] * 17, **options)
    submit(engine, "read", [0] * 17, read=16, copies="required")
    submit(engine, "lost", [1] * 17, read=16)
    assert engine.request_count == 2
