from datetime import timedelta

import pytest
from msgspec.structs import replace

from saltgate.billing.caching.schemas import CacheMiss, CacheReport
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering.filters import RecordFilter
from saltgate.billing.metering.repository import list_records


async def test_a_list_and_its_export_cover_the_same_requests(books):
    one, other = await books.caller(), await books.caller()
    price, second_price, first = await books.price(), await books.price(model="n"), books.now
    plain = replace(books.record(one, price, output=1), cache=CacheReport())
    books.advance(hours=1)
    expired, differing = (
        replace(books.record(caller, price, output=2), cache=CacheReport(miss=CacheMiss(reason, "")))
        for caller, reason in ((one, "expired"), (other, "differs"))
    )
    cancelled = replace(books.record(other, second_price, output=3), status="cancelled")
    await books.post(plain, expired, differing, cancelled)

    for span, given, expected in (
        ((None, None), {}, [plain, expired, differing, cancelled]),
        ((first, books.now), {}, [plain]),
        ((first + timedelta.resolution, None), {"model": "m"}, [expired, differing]),
        ((None, None), {"key_id": other.key.id}, [differing, cancelled]),
        ((None, None), {"miss": "any"}, [expired, differing]),
        ((None, None), {"miss": "expired"}, [expired]),
        ((None, None), {"status": "cancelled"}, [cancelled]),
    ):
        wanted = RecordFilter(**given)
        listed = (await books.do(list_records, PageRequest(), None, span, wanted)).data
        exported = await books.export("usage", "jsonl", start=span[0], end=span[1], records=wanted)
        ids = {record.id for record in expected}
        assert {record.id for record in listed} == {row["request_id"] for row in exported} == ids

    sums = await books.export("usage", "focus", records=RecordFilter(model="n"))
    assert [row["ConsumedQuantity"] for row in sums] in (["3"], ["3.0"])
    with pytest.raises(InvalidInputError, match="'miss' applies to single requests"):
        await books.export("usage", "focus", records=RecordFilter(miss="any"))
