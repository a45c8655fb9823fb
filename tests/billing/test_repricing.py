import msgspec

from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.billing.invoices.repricing import reprice_last_month
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import checked_price
from tests.support.pricing import Pricing
from tests.support.server import RATES

MILLION = 10**6


async def reprice(books, rates=None, **fields):
    body = {"model": "m", "per_million": RATES | (rates or {})} | fields
    price = await books.do(checked_price, msgspec.convert(body, NewPrice, dec_hook=decode_amount))
    repricing = await books.do(reprice_last_month, [price])
    return {
        bill.tenant_id: (str(bill.before), str(bill.after)) for bill in repricing.bills
    }, repricing.unsold_ttls


async def test_it_starts_from_the_real_bill_and_follows_the_plans(books):
    plans = [
        await books.send(create_plan, name="A", monthly_fee=31, included_credit=20),
        await books.send(create_plan, name="B", discount_percent=50),
    ]
    caller, price = await books.caller(plan_id=plans[0].id, tax_percent=Amount(10)), await books.price()
    await books.close("2027-02-02T00:00Z")
    await books.post(books.record(caller, price, uncached=4 * MILLION))
    books.advance(days=13)  # half of February
    await books.send(update_tenant, caller.tenant.id, plan_id=plans[1].id)
    await books.post(books.record(caller, price, uncached=8 * MILLION))
    [invoice] = await books.close("2027-03-05T00:00Z")
    await books.post(books.record(caller, price, uncached=MILLION))
    # Half the fee with 10 included, then half off, then tax: 15.5 + 0 + 4, and 15.5 + 2 + 12, times 1.1.
    assert await reprice(books, {"input": "3"}) == ({caller.tenant.id: ("21.45", "32.45")}, [])
    assert str(invoice.total) == "21.45"


async def test_a_list_price_leaves_own_prices_and_other_currencies_alone(books, use):
    own, euro = await books.caller(), await books.caller("EUR")
    await books.post(
        use(cache_write={"1h": MILLION, "5m": MILLION}),
        books.record(own, await books.price(tenant_id=own.tenant.id), output=MILLION),
        books.record(euro, await books.price(currency="EUR"), output=MILLION),
    )
    books.advance(days=30)
    assert await reprice(books, {"cache_write": {"60m": "7"}}) == (
        {use.caller.tenant.id: ("3.25", "8")},
        ["5m"],
    )
    assert await reprice(books, {"output": "6"}, tenant_id=own.tenant.id) == ({own.tenant.id: ("5", "6")}, [])
    assert await reprice(books, model="other") == ({}, [])


async def test_a_list_price_reaches_a_discounted_tenant_less_its_discount(books):
    await books.price()
    pricing = Pricing(books, await books.caller())
    await pricing.discount("25")
    await pricing.use(uncached=4 * MILLION)
    books.advance(days=30)
    tenant_id = pricing.caller.tenant.id
    assert await reprice(books, {"input": "2"}) == ({tenant_id: ("3", "6")}, [])
    assert await reprice(books, {"input": "2"}, tenant_id=tenant_id) == ({tenant_id: ("3", "8")}, [])
