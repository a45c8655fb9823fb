import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select
from structlog.testing import capture_logs

from saltgate.billing.content.transcripts import encoding, service
from saltgate.billing.content.transcripts.schemas import NewTranscript, Passage, Retention
from saltgate.billing.content.transcripts.tables import transcripts
from saltgate.billing.core.errors import NotFoundError, StoreError
from saltgate.billing.core.ids import new_id
from saltgate.billing.metering import transcripts as recording
from saltgate.billing.metering.transcripts import TranscriptRecorder
from saltgate.billing.operations.erasure import erase_tenant
from saltgate.billing.operations.sweep import sweep
from saltgate.billing.operations.transcripts import change_retention


async def retain(books, tenant_id, hours):
    await change_retention(books.database, books.database.write(), tenant_id, Retention(hours))


async def opted_in(books, hours=24):
    await retain(books, tenant_id := (await books.caller()).tenant.id, hours)
    return tenant_id


def transcript(books, tenant_id, text="Hi"):
    content = encoding.encode([Passage("text", text)], [])
    return NewTranscript(new_id("req", books.now), tenant_id, books.now, books.now, False, content)


async def store(books, tenant_id, count=1):
    new = [transcript(books, tenant_id) for _ in range(count)]
    await books.do(service.store_transcripts, tenant_id, new)
    return [one.request_id for one in new]


async def stored(books):
    return sorted(await books.do(lambda tx: tx.connection.scalars(select(transcripts.c.id))))


async def read(books, request_id):
    return await books.do(service.read_transcript, request_id, own_tenant_id=None)


@given(st.lists(st.tuples(st.integers(0, 150_000), st.sampled_from([0, 9, 300_000])), max_size=6))
@settings(max_examples=60)
def test_a_long_text_keeps_its_start_and_end_within_the_bound(sizes):
    passages = [
        Passage("text", f"<{number}{'é' * size}{number}>", name="n" * name)
        for number, (size, name) in enumerate(sizes)
    ]
    kept, whole = encoding.shortened(passages), "".join(one.text for one in passages)
    assert sum(len(one.text) + len(one.name or "") for one in kept) <= encoding.MOST_CHARACTERS
    if kept != passages:
        start, end = "".join("|" if one.kind == "omitted" else one.text for one in kept).split("|")
        assert (whole.startswith(start), whole.endswith(end), len(start + end) < len(whole)) == (True,) * 3


def test_empty_passages_are_bounded_too():
    assert len(encoding.encode([Passage("text", "")] * 50_000, [])) < encoding.MOST_CHARACTERS


async def test_it_expires_and_a_longer_retention_does_not_prolong_it(books):
    [request_id] = await store(books, tenant_id := await opted_in(books, 2))
    await retain(books, tenant_id, 100)
    books.advance(minutes=119)
    await books.do(sweep, books.now - books.now)
    assert (await read(books, request_id)).prompt == [Passage("text", "Hi")]
    books.advance(minutes=1)
    with pytest.raises(NotFoundError):
        await read(books, request_id)
    await books.do(sweep, books.now - books.now)
    assert await stored(books) == []


async def test_a_shorter_retention_or_none_deletes_at_once_and_only_the_tenants(books, monkeypatch):
    monkeypatch.setattr(service, "DELETED_AT_ONCE", 2)
    tenant_id, others = await opted_in(books), await store(books, await opted_in(books))
    await store(books, tenant_id, 5)
    books.advance(hours=2)
    recent = await store(books, tenant_id, 3)
    await retain(books, tenant_id, 1)
    assert await stored(books) == others + recent
    assert ((await read(books, recent[0])).expires_at - books.now).total_seconds() == 3600
    await retain(books, tenant_id, None)
    await store(books, tenant_id)  # as a worker does that has not heard yet
    assert await stored(books) == others


async def test_the_oldest_make_room_at_the_quota(books, monkeypatch):
    monkeypatch.setattr(service, "QUOTA_BYTES", 3 * service.LEAST_BYTES)
    tenant_id, others = await opted_in(books), await store(books, await opted_in(books))
    own = await store(books, tenant_id, 2) + await store(books, tenant_id, 3)
    assert await stored(books) == others + own[-3:]


@pytest.mark.parametrize("how", ["erasure", "opt-out"])
async def test_one_that_is_being_stored_is_waited_for_and_deleted(books, how):
    tenant_id = await opted_in(books)
    first, late = transcript(books, tenant_id), transcript(books, tenant_id)
    async with books.database.write() as tx:
        await service.store_transcripts(tx, tenant_id, [first])
        ending = asyncio.create_task(
            erase_tenant(books.database, tenant_id, "test")
            if how == "erasure"
            else retain(books, tenant_id, None)
        )
        await asyncio.sleep(0.2)
    await ending
    await books.do(service.store_transcripts, tenant_id, [late])
    assert await stored(books) == []


async def test_the_recorder_outlasts_an_outage_and_a_flood_drops_only_its_own(books, monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES_A_TENANT", 30_000)
    flooder, quiet, recorder = (
        await opted_in(books),
        await opted_in(books),
        TranscriptRecorder(books.database),
    )
    new = [transcript(books, tenant_id, "x" * 9000) for tenant_id in [flooder] * 5 + [quiet]]

    async def fail(*_):
        raise StoreError("down")

    with capture_logs() as logs:
        for one in new:
            recorder.add(one)
        with monkeypatch.context() as patch:
            patch.setattr(recording, "store_transcripts", fail)
            with pytest.raises(StoreError):
                await recorder.save()
        await recorder.close()
    assert await stored(books) == [one.request_id for one in new[:3] + new[-1:]]
    assert [(one["tenant"], one["count"]) for one in logs] == [(flooder, 2)]
