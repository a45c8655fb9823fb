"""Ending a tenant's own price, and correcting a scheduled one."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.prices.endings import cancel_price_end, end_price
from saltgate.billing.prices.importing.schemas import ImportOptions
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from saltgate.billing.prices.repository import add_price, get_price
from saltgate.billing.prices.schemas import NewEnd
from saltgate.billing.prices.service import withdraw_price
from tests.support.pricing import Pricing

DAY = timedelta(days=1)


@pytest.fixture
async def pricing(books):
    return Pricing(books, await books.caller())


async def test_after_its_own_price_a_tenant_pays_the_list_price_and_never_an_older_one(books, pricing):
    await books.price()
    await pricing.own_price("0.5")
    books.advance(hours=1)
    own = await pricing.own_price("0.7")
    books.advance(hours=1)
    assert await pricing.input_rate() == "0.7"
    ended = await books.send(end_price, own.id)
    assert (ended.effective_until, await pricing.input_rate()) == (books.now, "1")

    books.advance(hours=1)
    await books.price({"input": "2"})
    assert await pricing.input_rate() == "2"
    assert await books.send(end_price, own.id) == ended
    for revive in (books.send(end_price, own.id, at=books.now + DAY), books.do(cancel_price_end, own.id)):
        with pytest.raises(ConflictError, match="has ended"):
            await revive
    await books.post(books.record(pricing.caller, own, ended.effective_from, uncached=10**6))
    assert await books.balance(pricing.caller) == "-0.7"
    await books.assert_reconciled()


async def test_a_scheduled_end_can_be_moved_or_cancelled(books, pricing):
    await books.price()
    own, instant = await pricing.own_price("0.5"), timedelta(microseconds=1)
    await books.send(end_price, own.id, at=books.now + DAY)
    assert [await pricing.input_rate(DAY - instant), await pricing.input_rate(DAY)] == ["0.5", "1"]
    await books.send(end_price, own.id, at=books.now + 2 * DAY)
    assert [await pricing.input_rate(DAY), await pricing.input_rate(2 * DAY)] == ["0.5", "1"]
    await books.do(cancel_price_end, own.id)
    assert await pricing.input_rate(9 * DAY) == "0.5"
    ends = [one for one in await books.all(audit_events, AuditEvent) if one.action.endswith("end")]
    first, second = "2027-01-16T12:00:00Z", "2027-01-17T12:00:00Z"
    assert [(one.before["effective_until"], one.details["effective_until"]) for one in ends] == [
        *((None, first), (first, second), (second, None))
    ]


async def test_ends_that_make_no_sense_are_refused(books, pricing):
    listed, own = await books.price(), await pricing.own_price("0.5")
    later = await pricing.own_price("0.6", effective_from=books.now + DAY)
    for price, at, error, words in (
        (listed, None, ConflictError, "Only a tenant's own"),
        (own, books.now - DAY, InvalidInputError, "in the past"),
        (own, books.now + 2 * DAY, ConflictError, later.id),
        (later, None, InvalidInputError, "withdraw it"),
        (later, later.effective_from, InvalidInputError, "withdraw it"),
    ):
        with pytest.raises(error, match=words):
            await books.send(end_price, price.id, at=at)
    books.advance(days=1)
    with pytest.raises(ConflictError, match="been replaced"):
        await books.send(end_price, own.id)


async def test_an_end_warns_of_what_the_tenant_loses(books, pricing):
    own = await pricing.own_price("0.5", cache_write={"5m": "1", "1h": "2"})
    assert await pricing.warned(end_price, own.id, NewEnd(books.now + DAY)) == {
        "no_price": "m has no list price in USD, so the requests of Acme will be refused."
    }
    await books.price({"cache_write": {"300s": "1"}}, tier_multipliers={"flex": None})
    await pricing.own_price("0.6", effective_from=books.now + 3 * DAY)
    warned = await pricing.warned(end_price, own.id, NewEnd())
    assert list(warned) == ["ttl_ended", "tier_ended", "later_price"]
    assert "cache writes for 1h on m" in warned["ttl_ended"]


async def test_the_audit_log_has_the_rates_that_a_price_replaces(books):
    await books.price()
    await books.price({"input": "1.5"})
    first, second = await books.all(audit_events, AuditEvent)
    assert not first.before
    assert (second.before["per_million"]["input"], second.details["per_million"]["input"]) == ("1", "1.5")


@pytest.mark.parametrize("corrected", ["by hand", "by an import", "in the release"])
async def test_withdrawing_a_correction_changes_nothing(books, pricing, corrected):
    await books.price()
    mistake = await books.price({"input": "20"}, effective_from=books.now + DAY)
    if corrected == "by hand":
        correction = await books.price({"input": "2"}, effective_from=mistake.effective_from)
    elif corrected == "by an import":
        sheet = b"model,input,output,cache_read,effective_from\nm,2,5,0.1,2027-01-16T12:00Z"
        result = await books.do(import_prices, read_table(sheet), ImportOptions())
        assert "scheduled for the same moment (input 20" in str(result.warnings)
        correction = result.prices[0].price
    else:  # which left both standing
        rates = replace(mistake.per_million, input=mistake.per_million.input * mistake.per_million.cache_read)
        correction = replace(mistake, id=new_id("price", books.now), per_million=rates)
        await books.do(add_price, correction)
    assert await pricing.input_rate(DAY) == "2"
    await books.do(withdraw_price, correction.id)
    assert await pricing.input_rate(DAY) == "1"
    assert (await books.do(get_price, mistake.id)).withdrawn_at


async def test_an_import_warns_before_it_brings_an_ended_price_back(books, pricing):
    sheet = read_table(b"model,input,output,cache_read,tenant\nm,0.5,5,0.1,Acme")
    [row] = (await books.do(import_prices, sheet, ImportOptions())).prices
    await books.send(end_price, row.price.id, at=books.now + DAY)
    assert (await books.do(import_prices, sheet, ImportOptions())).unchanged_rows == [2]
    books.advance(days=1)
    assert "has been ended" in str((await books.do(import_prices, sheet, ImportOptions(True))).warnings)
