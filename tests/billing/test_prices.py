from datetime import timedelta

import pytest

from saltgate.billing.core.errors import ConflictError, InvalidInputError, NotFoundError
from saltgate.billing.prices.service import create_starter_price, withdraw_price
from saltgate.billing.workers.catalog import Catalog


async def in_force(books, catalog, caller):
    await catalog.refresh()
    return catalog.prices.in_force("m", caller.tenant, books.now)


async def test_a_price_takes_over_at_its_microsecond(books):
    catalog, caller = Catalog(books.database), await books.caller()
    assert await in_force(books, catalog, caller) is None
    future = await books.price({"input": "2"}, effective_from=books.now + timedelta(hours=1))
    present = await books.price()
    books.advance(hours=1, microseconds=-1)
    assert await in_force(books, catalog, caller) == present
    books.advance(microseconds=1)
    assert await in_force(books, catalog, caller) == future


async def test_a_tenants_own_price_beats_a_newer_list_price_and_is_its_alone(books):
    catalog, favoured, other = Catalog(books.database), await books.caller(), await books.caller()
    own = await books.price(tenant_id=favoured.tenant.id)
    books.advance(seconds=1)
    listed = await books.price()
    assert [await in_force(books, catalog, caller) for caller in (favoured, other)] == [own, listed]


async def test_a_price_applies_only_in_its_currency(books):
    catalog, caller = Catalog(books.database), await books.caller("EUR")
    await books.price()
    assert await in_force(books, catalog, caller) is None
    with pytest.raises(InvalidInputError, match="billed in EUR"):
        await books.price(tenant_id=caller.tenant.id, currency="USD")
    assert (await books.price(tenant_id=caller.tenant.id)).currency == "EUR"


async def test_only_a_future_price_can_be_withdrawn(books):
    catalog, caller = Catalog(books.database), await books.caller()
    present, future = await books.price(), await books.price(effective_from=books.now + timedelta(days=1))
    await catalog.refresh()
    assert (await books.do(withdraw_price, future.id)).withdrawn_at == books.now
    with pytest.raises(ConflictError):
        await books.do(withdraw_price, present.id)
    books.advance(days=2)
    assert await in_force(books, catalog, caller) == present


async def test_bad_prices_are_refused(books):
    with pytest.raises(InvalidInputError, match="past"):
        await books.price(effective_from=books.now - timedelta(microseconds=1))
    with pytest.raises(InvalidInputError, match="'1d'"):
        await books.price({"cache_write": {"1d": "1"}})
    with pytest.raises(InvalidInputError, match="twice"):
        await books.price({"cache_write": {"60m": "1", "1h": "2"}})
    with pytest.raises(InvalidInputError, match="does not list"):
        await books.price(implicit_ttl="12h")
    with pytest.raises(NotFoundError):
        await books.price(tenant_id="ten_nobody")


async def test_the_implicit_ttl_is_off_unless_it_is_listed(books):
    assert (await books.price()).implicit_ttl is None
    assert (await books.price({"cache_write": {"30m": "1"}})).implicit_ttl == "30m"
    assert (await books.price({"cache_write": {"30m": "1"}}, implicit_ttl=None)).implicit_ttl is None


async def test_a_starter_price_never_replaces_one_that_the_operator_chose(books):
    assert (await books.do(create_starter_price, "new")).starter
    assert await books.do(create_starter_price, "new") is None
    await books.price()
    assert await books.do(create_starter_price, "m") is None
    assert await books.do(create_starter_price, "added later") is None
