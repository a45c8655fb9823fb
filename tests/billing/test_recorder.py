import asyncio
import errno
import os
import zlib
from pathlib import Path

import pytest
from msgspec.structs import replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.ledger.service import list_entries
from saltgate.billing.metering import recorder as recorder_module
from saltgate.billing.metering.recorder import UsageRecorder
from saltgate.billing.metering.replay import replay_orphan
from saltgate.billing.metering.repository import list_records
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.metering.spool import Spool, read_spool, spool_files


@pytest.fixture
def spool(tmp_path):
    spool = Spool(tmp_path, "wrk_1").create()
    yield spool
    spool.close(delete=False)


@pytest.fixture
async def recorder(books, spool):
    posted = asyncio.Queue()
    recorder = UsageRecorder(
        books.database, spool, lambda postings, *_: posted.put_nowait(postings), patience_seconds=0
    )
    recorder.posted = posted
    replaying = asyncio.create_task(recorder.keep_replaying())
    yield recorder
    replaying.cancel()
    await asyncio.wait([replaying])
    await recorder.close()


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_records_that_arrive_together_share_a_commit(books, use, recorder):
    assert all(await asyncio.gather(*(recorder.record(Posting(use(uncached=10**6))) for _ in range(50))))
    entries = (await books.do(list_entries, use.caller.tenant.id, PageRequest())).data
    assert [entry.amount for entry in entries] == [Amount(50)]


@pytest.mark.parametrize("cut", ["before the commit", "after the commit", "silently"])
async def test_a_cut_connection_leaves_each_record_once(books, use, recorder, monkeypatch, tmp_path, cut):
    async def commit(database, postings):
        if cut != "before the commit":
            await commit_usage(database, postings)
        if cut == "silently":
            await asyncio.Future()
        raise StoreError("the connection was cut")

    monkeypatch.setattr(recorder_module, "commit_usage", commit)
    monkeypatch.setattr(recorder_module, "_COMMIT_SECONDS", 0.2)
    posting = Posting(use(uncached=10**6))
    assert not await recorder.record(posting)
    assert read_spool(*spool_files(tmp_path)) == ([posting], [])
    assert await recorder.posted.get() == [posting]
    assert (await books.balance(use.caller), (await books.report()).totals.requests) == ("-1", 1)
    assert not recorder.database_outage


async def test_with_neither_database_nor_disk_a_request_fails_and_is_recorded_later_as_free(
    books, use, recorder, monkeypatch
):
    async def fail(*_):
        raise StoreError("down")

    with monkeypatch.context() as broken:
        broken.setattr(recorder_module, "commit_usage", fail)
        broken.setattr(os, "pwrite", no_space)
        with pytest.raises(StoreError):
            await recorder.record(Posting(use(uncached=5)))
        assert recorder.spool_outage
    await recorder.posted.get()
    records = (await books.do(list_records, PageRequest())).data
    assert [(record.status, str(record.cost)) for record in records] == [("failed", "0")]
    assert not recorder.spool_outage


async def test_a_record_that_can_never_be_written_is_set_aside_and_blocks_no_other(
    books, use, recorder, tmp_path
):
    bad = Posting(replace(use(uncached=5), price_id="price_unknown"))
    await asyncio.gather(recorder.record(bad), recorder.record(Posting(use(uncached=10**6))))
    await recorder.posted.get()
    assert await books.balance(use.caller) == "-1"
    assert read_spool(tmp_path / "wrk_1.v1.rejected") == ([bad], [])


async def test_only_a_dead_workers_spool_is_adopted_and_only_once(books, use, spool, tmp_path):
    dead = Spool(tmp_path, "wrk_2").create()
    dead.append([Posting(books.record(use.caller, await books.price({"input": "1e-18"}), uncached=1))])
    dead.close(delete=False)
    [orphan] = Spool.adopt_orphans(tmp_path)
    assert list(Spool.adopt_orphans(tmp_path)) == []
    for _ in range(2):
        await replay_orphan(books.database, orphan)
    orphan.close(delete=True)
    assert await books.balance(use.caller) == "-0." + "0" * 23 + "1"


def test_a_damaged_line_is_set_aside_and_a_torn_last_one_ignored(use, spool, tmp_path):
    postings = [Posting(use(output=tokens)) for tokens in (1, 777, 3, 4)]
    spool.append(postings)
    [path] = spool_files(tmp_path)
    path.write_bytes(path.read_bytes().replace(b'"output":777', b'"output":778')[:-9])
    path.write_bytes(b"%08x {}\n" % zlib.crc32(b"{}") + path.read_bytes())
    assert spool.read() == [postings[0], postings[2]]
    assert b'"output":778' in path.with_suffix(".rejected").read_bytes()


def test_an_append_that_fails_half_way_leaves_nothing(use, spool, monkeypatch):
    first, last = Posting(use()), Posting(use())
    spool.append([first])
    with monkeypatch.context() as broken:
        broken.setattr(os, "fsync", no_space)
        with pytest.raises(OSError, match="No space"):
            spool.append([Posting(use()) for _ in range(3)])
    spool.append([last])
    assert spool.read() == [first, last]


def test_a_spool_of_version_1_opens():
    [posting], damaged = read_spool(Path(__file__).with_name("sample.v1.spool"))
    assert (str(posting.record.cost), posting.receipt.reply, damaged) == ("0.0002436", b"reply", [])
