from datetime import timedelta

from sqlalchemy import select

from saltgate.billing.content import responses
from saltgate.billing.content.responses import StoredResponse, stored_responses
from saltgate.billing.core.ids import new_id
from saltgate.billing.workers.response_bound import delete_excess_responses


async def store(books, tenant_id, count):
    """Responses of five bytes each."""
    ids = [new_id("resp", books.now + timedelta(microseconds=number)) for number in range(count)]
    books.advance(seconds=1)
    for one in ids:
        response = StoredResponse(one, tenant_id, b"in", b"out", books.now + timedelta(days=1))
        await books.do(responses.add_response, response)
    return ids


async def kept(books, most_bytes):
    await delete_excess_responses(books.database, most_bytes)
    async with books.database.read() as tx:
        return sorted(await tx.connection.scalars(select(stored_responses.c.id)))


async def test_a_tenant_keeps_its_newest_responses_and_those_from_before_the_bound(books, monkeypatch):
    tenant_id, other_id = [(await books.caller()).tenant.id for _ in range(2)]
    unsized = await store(books, tenant_id, 1)
    async with books.database.write() as tx:
        await tx.update(stored_responses, size=None)
    others, own = await store(books, other_id, 3), await store(books, tenant_id, 7)
    assert await kept(books, 10**15) == unsized + others + own

    monkeypatch.setattr(responses, "_DELETED_FOR_ROOM_AT_ONCE", 2)
    await books.do(responses.delete_response, tenant_id, own.pop(-2))  # which gives its room back
    assert await kept(books, 15) == unsized + others + own[-3:]
