"""Kept blocks, with a scripted model that checks every KV slot which it reads."""

import errno
import random
import stat
import threading
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path
from unittest.mock import ANY

import pytest

from saltgate.engine import SamplingParams
from saltgate.engine.cache import files, tiers
from saltgate.engine.cache.files import BlockFiles, CachePartition
from saltgate.engine.messages import Allowance, Delta, Finished, Generate, RetainedRange, Retention, Started
from saltgate.engine.scheduler import scheduler
from tests.support.engines import KINDS, NOW_MS, ScriptedEngine
from tests.support.sweeps import sized

PROMPT = list(range(33))  # eight blocks and a token
HOUR_MS = 3_600_000

_ids = count()


@pytest.fixture
def start(tokenizer, tmp_path):
    def start(**settings):
        return ScriptedEngine(
            tokenizer, lambda _: ord("a"), **{"blocks": 12, "folder": tmp_path / "m"} | settings
        )

    return start


@pytest.fixture
def on_disk(tmp_path):
    return lambda: sorted(tmp_path.rglob("*.kv"))


def submit(engine, prompt=PROMPT, *, new=(), renewed=(), salt=b"a", owner=("a", 0), max_tokens=1, **more):
    """`new` and `renewed` are how far, with a snapshot there, and for how many milliseconds."""
    retained = [
        [RetainedRange(first, own[0] // 4 * 4, engine.now_ms + own[1]) for first in (0, own[0] // 4 * 4)]
        if own
        else []
        for own in (renewed, new)
    ]
    retention = Retention(*owner, *retained)
    request = Generate(
        str(next(_ids)), prompt, SamplingParams(max_tokens=max_tokens), salt, retention=retention, **more
    )
    engine.add(request)
    return request.request_id


def reused(engine, *arguments, **options):
    submit(engine, *arguments, **options)
    ending = engine.run_to_end()[-1]
    engine.settle()
    return ending.reused_tokens


def flood(engine):
    for salt in (b"x", b"y"):
        reused(engine, [7] * (engine.info.max_model_len - 1), salt=salt + str(next(_ids)).encode())


def pass_time(engine, span_ms):
    engine.now_ms += span_ms
    engine.step()
    engine.settle()


class Gate:
    """Holds up a method of `BlockFiles` until it is opened."""

    def __init__(self, monkeypatch, name):
        self.opened, self.calls, original = threading.Event(), 0, getattr(BlockFiles, name)

        def held(*arguments):
            self.calls += 1
            assert self.opened.wait(30)
            return original(*arguments)

        monkeypatch.setattr(BlockFiles, name, held)


@pytest.mark.parametrize("settings", [{}, {"ram_blocks": 3}, {"ram_blocks": 8, "folder": None}])
def test_kept_blocks_come_back_after_a_flood_and_only_under_their_salt(start, settings):
    engine = start(**settings)
    reused(engine, new=(24, HOUR_MS))
    flood(engine)
    assert (engine.cached_tokens(PROMPT, b"a"), reused(engine, salt=b"b"), reused(engine)) == (24, 0, 24)
    assert engine.tiers.blocks_in_ram == min(6, settings.get("ram_blocks", 0))


def test_every_prefix_of_a_windows_lease_comes_back_and_only_its_window_is_read(start, monkeypatch):
    engine = start(window=6, budget=4)
    assert engine.caches.pools[1].block_count < len(PROMPT) // 4
    reused(engine)  # what it finds by luck is not in hand for all of the prompt
    submit(engine, new=(32, 5000))
    while engine.request_count:  # far slower than the lease is long
        engine.now_ms += 60_000
        engine.step()
    engine.settle()
    assert [reused(start(window=6), PROMPT[:length]) for length in (5, 13, 22)] == [4, 12, 20]
    (gate := Gate(monkeypatch, "read")).opened.set()
    assert (reused(start(window=6)), gate.calls) == (32, 8 + 2)


def test_a_lost_snapshot_falls_back_to_an_earlier_one_and_is_mended(start, on_disk):
    engine = start(states=8)
    for offset in (12, 28):
        reused(engine, new=(offset, HOUR_MS))
    assert [reused(start(states=8), PROMPT[:length]) for length in (12, 27, 33)] == [0, 12, 28]
    [last] = (
        path
        for path in on_disk()
        if path.stem == engine._opener.chain(b"a", ()).blocks(PROMPT, 6, 7)[0].hex() + "01"
    )
    last.write_bytes(b"")
    assert reused(start(states=8), renewed=(28, HOUR_MS)) == 12
    assert reused(start(states=8)) == 28


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_that_is_written_again_as_its_lease_ends_is_kept_whole(start, kind):
    engine = start(budget=4, **KINDS[kind])
    reused(engine, PROMPT[:17], new=(16, 5000))
    submit(engine, new=(16, HOUR_MS))
    engine.step()
    engine.now_ms += 60_000
    engine.run_to_end()
    engine.settle()
    assert reused(start(**KINDS[kind]), PROMPT[:17]) == 16


def test_a_busy_engine_still_takes_snapshots_for_further_choices(start):
    engine = start(states=8, blocks=400, max_running=32, budget=256)
    engine.add(Generate("many", list(range(200)), SamplingParams(n=32, max_tokens=10), b""))
    engine.run_to_end()
    assert sum(engine.model.step_sizes) < 200 + 32 * (8 + 10)


def test_what_is_in_ram_is_not_read_from_disk(start, on_disk):
    engine = start(ram_blocks=8)
    reused(engine, new=(32, HOUR_MS))
    flood(engine)
    for path in on_disk():
        path.unlink()
    assert reused(engine) == 32


def test_a_renewal_that_finds_no_file_writes_it_again_from_ram(start, on_disk):
    engine = start(ram_blocks=8)
    reused(engine, new=(32, 5000))
    for path in on_disk():
        path.unlink()
    reused(engine, renewed=(32, HOUR_MS))
    assert reused(start()) == 32


def test_the_time_until_a_prompt_is_computed_does_not_use_up_its_deadline(start, on_disk):
    submit(engine := start(), new=(32, 5000))
    engine.now_ms += 60_000
    engine.run_to_end()
    pass_time(engine, 4999)
    assert len(on_disk()) == 8


def test_a_restart_finds_the_blocks_and_their_renewed_deadlines(start, on_disk):
    engine = start()
    reused(engine, new=(32, 5000))
    reused(engine, renewed=(16, HOUR_MS))
    assert reused(start()) == 32
    pass_time(engine := start(), 7000)
    assert (len(on_disk()), reused(engine)) == (4, 16)
    pass_time(engine, 2 * HOUR_MS)
    assert on_disk() == []


def test_other_weights_reuse_nothing_and_free_the_space(start, on_disk):
    reused(start(), new=(32, HOUR_MS))
    assert (reused(start(identity=b"other")), on_disk()) == (0, [])


def test_only_the_processs_owner_can_read_them(start, tmp_path):
    reused(start(folder=tmp_path / "deep/er"), new=(32, HOUR_MS))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_file_of_format_1_opens(tmp_path):
    partition, name = CachePartition.of("owner", 7), bytes(range(32))
    owner = tmp_path / "v1-9372c470eeadd5ecd9c3c74c2b3cb633/4c1029697ee358715d3a14a2add817c4.7"
    owner.mkdir(parents=True)
    (owner / f"{name.hex()}.kv").write_bytes(Path(__file__).with_name("sample.v1.kv").read_bytes())
    blocks = BlockFiles(tmp_path, b"model")
    assert ([found[:2] for found in blocks.scan()], blocks.read(partition, name)) == (
        [(partition, name)],
        b"keys and values",
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, _: path.write_bytes(path.read_bytes()[:-1] + b"!"),
        lambda path, _: path.write_bytes(path.read_bytes()[:20]),
        lambda path, _: path.write_bytes(b""),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, _: path.unlink(),
    ],
    ids=["a flipped byte", "cut short", "empty", "another block", "deleted"],
)
def test_damaged_blocks_are_computed_again_and_mended(start, on_disk, damage):
    engine = start()
    reused(engine, new=(32, HOUR_MS))
    flood(engine)
    names = engine._opener.chain(b"a", ()).blocks(PROMPT, 0, 8)
    paths = [path for name in names for path in on_disk() if path.stem == name.hex()]
    for index in (3, 6):
        damage(paths[index], paths[0])
    assert reused(engine, renewed=(32, HOUR_MS)) == 12
    assert reused(start()) == 32


def test_blocks_go_when_they_expire_but_not_while_a_queued_request_counts_on_them(start, on_disk):
    engine = start(max_running=1)
    reused(engine, new=(32, 5000))
    flood(engine)
    pass_time(engine, 4999)
    assert len(on_disk()) == 8
    submit(engine, [1], max_tokens=40)
    submit(engine, renewed=(16, HOUR_MS))
    pass_time(engine, 60_000)
    assert (len(on_disk()), engine.run_to_end()[-1].reused_tokens) == (4, 16)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_is_left_keeps_nothing_and_lengthens_nothing(start, on_disk, kind):
    engine = start(budget=8, **KINDS[kind])
    reused(engine, PROMPT[:9], new=(8, 5000))
    request_id = submit(engine, new=(32, HOUR_MS))
    for _ in range(2):
        engine.step()
    engine.abort(request_id)
    pass_time(engine, 7000)
    assert on_disk() == []


def test_an_allowance_of_nothing_computes_and_keeps_the_prompt(start, on_disk):
    engine = start()
    name = submit(engine, PROMPT[:32], new=(32, HOUR_MS), allowance=Allowance(0, final=True))
    assert engine.run_to_end() == [
        Started(name, 0, computed_seconds=ANY),
        Delta(name, 0, [], "", [], "length"),
        Finished(name, 0, 32, 0, False),
    ]
    engine.settle()
    assert len(on_disk()) == 8


def test_a_purge_drops_one_owners_earlier_blocks_even_those_on_their_way(start, on_disk):
    engine = start()
    for owner in (("a", 0), ("a", 5), ("b", 0)):
        reused(engine, PROMPT[:9], new=(8, HOUR_MS), owner=owner, salt=repr(owner).encode())
    submit(engine, new=(32, HOUR_MS))
    engine.tiers.purge({"a": 5})
    engine.run_to_end()
    engine.settle()
    assert (len(on_disk()), engine.tiers.blocks_on_disk) == (4, 4)


def test_a_slow_read_stalls_nobody_and_is_made_once(start, monkeypatch):
    reused(start(), new=(32, HOUR_MS))
    engine, gate = start(blocks=32), Gate(monkeypatch, "read")
    readers = {submit(engine), submit(engine)}
    other = submit(engine, [1], max_tokens=20)
    assert {event.request_id for _ in range(20) for event in engine.step()} == {other}
    assert engine.request_count == 2
    gate.opened.set()
    assert {
        one.request_id for one in engine.run_to_end() if one == Started(one.request_id, 32, None, ANY)
    } == readers
    assert gate.calls == 8


def test_a_read_that_never_ends_gives_its_blocks_up_and_is_computed_instead(start, monkeypatch):
    reused(start(), new=(32, HOUR_MS))
    engine, gate = start(), Gate(monkeypatch, "read")
    submit(engine, [1], max_tokens=47)
    submit(engine)
    for _ in range(47):
        engine.step()
    assert (engine.request_count, engine.scheduler.preemptions) == (1, 1)
    monkeypatch.setattr(scheduler, "DISK_TIMEOUT_SECONDS", 0)
    assert engine.run_to_end()[-1].reused_tokens == 0
    gate.opened.set()


def test_a_slow_disk_holds_back_new_writers_and_nobody_else(start, monkeypatch, on_disk):
    monkeypatch.setattr(tiers, "_LEAST_BACKLOG_BYTES", 1)
    engine, gate = start(ram_blocks=4), Gate(monkeypatch, "write")
    submit(engine, new=(32, HOUR_MS))
    engine.run_to_end()
    submit(engine, new=(32, HOUR_MS), salt=b"b")
    whole_pool = submit(engine, [1], max_tokens=47)
    assert {event.request_id for _ in range(60) for event in engine.step()} == {whole_pool}
    assert (engine.request_count, engine.tiers.has_room) == (1, True)
    gate.opened.set()
    engine.run_to_end()
    engine.settle()
    assert (len(on_disk()), reused(start())) == (16, 32)


def test_on_a_full_disk_blocks_stay_in_ram_until_there_is_room(start, monkeypatch, on_disk, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(files, "_set_deadline", full)
        reused(engine, new=(32, HOUR_MS))
        flood(engine)
        assert (engine.tiers.has_room, reused(engine), list(tmp_path.rglob("*.new"))) == (False, 32, [])
    pass_time(engine, 1000)
    assert (engine.tiers.has_room, len(on_disk()), engine.tiers.blocks_in_ram) == (True, 8, 0)


def test_blocks_of_a_model_that_is_not_served_expire_too(start, on_disk, tmp_path):
    engine = start()
    reused(engine, new=(32, 5000))
    reused(engine, renewed=(8, HOUR_MS))
    files.delete_expired(tmp_path / "m", NOW_MS + 5001)
    assert len(on_disk()) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_random_traffic_always_gets_back_what_is_kept(start, tmp_path, kind):
    seen = Counter()
    for seed, stages in enumerate([1] * sized(20, thorough=40) + [2, 3, 4] * sized(1, thorough=2)):
        chance = random.Random(seed)
        engine = start(
            stages=stages,
            blocks=chance.randint(6, 14),
            budget=chance.choice([3, 16, 64]),
            ram_blocks=chance.choice([0, 5]),
            folder=tmp_path / str(seed),
            **KINDS[kind],
        )
        stems, requests, kept = [chance.choices(b"ab", k=20) for _ in range(2)], {}, defaultdict(set)
        for turn in count():
            events = []
            if turn >= 150 and not engine.request_count:
                break
            if turn < 150 and (move := chance.random()) < 0.2:
                stem, salt, length = (
                    chance.randrange(2),
                    chance.choice([b"a", b"b", b"c"]),
                    chance.randint(2, 20),
                )
                new = (chance.randint(0, length), HOUR_MS)
                name = submit(
                    engine, stems[stem][:length], new=new, salt=salt, max_tokens=chance.randint(1, 4)
                )
                usable = [offset for offset in kept[stem, salt] if offset < length]
                if kind == "dense":
                    promised = max(usable, default=0)
                else:  # it does not skip what it has to keep, and may not have kept yet
                    is_kept = not new[0] // 4 or new[0] // 4 * 4 in kept[stem, salt]
                    promised = max((one for one in usable if is_kept or one <= new[0]), default=0)
                requests[name] = (stem, salt), new[0] // 4 * 4, promised
            elif turn < 150 and move < 0.24 and requests:
                events = engine.abort(chance.choice(list(requests)[-3:]))
            else:
                events = engine.step()
                seen["loading"] += any(sequence.load for sequence in engine.scheduler.running)
            for event in events:
                space, retained, promised = requests[event.request_id]
                if isinstance(event, Started):
                    assert event.reused_tokens >= promised
                    seen["promised"] += promised > 0
                elif isinstance(event, Delta):
                    kept[space].update([retained] if kind == "recurrent" else range(0, retained + 1, 4))
        assert engine.holds_nothing
        seen["preempted"] += engine.scheduler.preemptions
    assert min(seen[case] for case in ("loading", "promised", "preempted")) >= 20, seen
