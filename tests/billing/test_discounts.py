"""Discounts off the list price. The list is input 1, read 0.10 and output 5."""

import asyncio
from datetime import timedelta

import msgspec
import pytest
from sqlalchemy import event

from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError, NotFoundError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.costs.margins import margin_report
from saltgate.billing.costs.query import MarginQuery
from saltgate.billing.costs.service import create_cost
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.service import record_fixed_models
from saltgate.billing.operations.pricing import give_discount, set_price
from saltgate.billing.prices.discounts import cancel_discount_end, end_discount, withdraw_discount
from saltgate.billing.prices.endings import end_price
from saltgate.billing.prices.repository import get_price, list_prices
from saltgate.billing.prices.schemas import NewDiscount, NewPrice, Price
from saltgate.billing.prices.service import withdraw_price
from saltgate.billing.prices.tables import prices
from tests.support.books import amounts
from tests.support.pricing import Pricing
from tests.support.server import RATES

M, DAY = 10**6, timedelta(days=1)


@pytest.fixture
async def pricing(books):
    await books.price()
    return Pricing(books, await books.caller(billing="postpaid"))


def body(schema, **fields):
    return msgspec.convert(fields, schema, dec_hook=decode_amount)


async def test_a_discount_follows_the_list_and_all_figures_agree(books, pricing):
    await books.price({"input": "3"}, effective_from=books.now + DAY)  # before the discount is given
    await pricing.discount("12.5")
    admitted_at = await pricing.in_force()
    assert await pricing.use(uncached=8 * M) == "7"
    books.advance(days=1)
    assert await pricing.use(uncached=8 * M) == "21"
    await books.price({"input": "4"})
    assert await pricing.use(uncached=8 * M, tier="batch") == "14"
    await books.post(books.record(pricing.caller, admitted_at, books.now - DAY, uncached=8 * M))
    assert await books.do(get_price, admitted_at.id) == admitted_at

    assert await books.balance(pricing.caller) == "-49"
    books.advance(hours=1)
    invoice = await books.invoice(pricing.caller)
    assert amounts(invoice) == [("usage", "14"), ("usage", "21"), ("usage", "14")]
    assert invoice.lines[0].description == "m, input, 12.5% off"
    assert str((await books.do(margin_report, MarginQuery())).totals[0].revenue) == "49"
    for dataset in ("usage", "invoices"):
        rows = await books.export(dataset, "focus")
        costs = [(row["ListCost"], row["ContractedCost"], row["BilledCost"]) for row in rows]
        assert sorted(costs) == [("16.0", "14.0", "14.0")] * 2 + [("24.0", "21.0", "21.0")]
        assert (rows[0]["ListUnitPrice"], rows[0]["ContractedUnitPrice"]) == ("1.0", "0.875")
    assert len((await books.do(list_prices, PageRequest())).data) == 3
    await books.assert_reconciled()


async def test_an_own_price_beats_a_models_discount_which_beats_one_on_all(books, pricing):
    await books.price(model="other")
    await books.price(model="left out")
    own, of_model = await pricing.own_price("0.95"), await pricing.discount("20", model="m")
    await pricing.discount("10")
    await pricing.discount("0", model="left out")
    assert [await pricing.input_rate(model=one) for one in ("m", "other", "left out")] == ["0.95", "0.9", "1"]
    await books.send(end_price, own.id)
    assert await pricing.input_rate() == "0.8"
    await books.send(end_discount, of_model.id)
    assert await pricing.input_rate() == "0.9"
    assert await Pricing(books, await books.caller()).input_rate() == "1"


async def test_a_plans_discount_comes_off_what_is_left(books):
    await books.price()
    plan = await books.send(create_plan, name="Pro", discount_percent="50")
    pricing = Pricing(books, await books.caller(billing="postpaid", plan_id=plan.id))
    warned = await pricing.warned(give_discount, NewDiscount(pricing.caller.tenant.id, Amount(20), "m"))
    assert warned["plan_discount"] == "The plan Pro takes a further 50% off, on the invoice."
    await pricing.use(uncached=100 * M)
    [invoice] = await books.close("2027-02-01T01:00Z")
    assert amounts(invoice) == [("usage", "80"), ("discount", "-40")]


async def test_a_discount_is_dated_and_no_earlier_one_comes_back(books, pricing):
    await pricing.discount("10")
    start = books.now + DAY
    await pricing.discount("90", effective_from=start)
    correction = await pricing.discount("30", effective_from=start, effective_until=start + DAY)
    assert [await pricing.input_rate(days * DAY) for days in range(3)] == ["0.9", "0.7", "1"]
    await books.do(cancel_discount_end, correction.id)
    assert await pricing.input_rate(2 * DAY) == "0.7"
    await books.do(withdraw_discount, correction.id)
    assert await pricing.input_rate(DAY) == "0.9"


async def test_a_withdrawn_list_price_takes_its_discounted_one_along(books, pricing):
    later = await books.price({"input": "2"}, effective_from=books.now + DAY)
    await pricing.discount("10", effective_from=books.now + DAY)
    derived = await pricing.in_force(DAY)
    with pytest.raises(ConflictError, match="less a discount"):
        await books.do(withdraw_price, derived.id)
    await books.do(withdraw_price, later.id)
    books.advance(days=1)
    assert await pricing.use(uncached=M) == "0.9"
    await books.assert_reconciled()


async def test_a_discounted_rate_has_no_more_digits_than_any_other(books, pricing):
    await books.price({"input": "0.000000000000000019"})
    await pricing.discount("33.33")
    assert await pricing.input_rate() == "0.000000000000000012"


async def test_bad_discounts_are_refused(books, pricing):
    for percent, fields, words in (
        ("100.01", {}, "from 0 to 100"),
        ("1.005", {}, "2 decimals"),
        ("0", {}, "above 0"),
        ("5", {"effective_from": books.now - DAY}, "in the past"),
        ("5", {"effective_until": books.now}, "after the discount's start"),
    ):
        with pytest.raises(InvalidInputError, match=words):
            await pricing.discount(percent, **fields)
    with pytest.raises(NotFoundError):
        await books.do(give_discount, NewDiscount("ten_nobody", Amount(5)))
    with pytest.raises(ConflictError, match="has started"):
        await books.do(withdraw_discount, (await pricing.discount("5")).id)


async def test_likely_mistakes_are_warned_of(books, pricing):
    await books.do(record_fixed_models, {"m": ModelDefinition("m", "weights")})
    tenant_id = pricing.caller.tenant.id

    async def given(percent, **fields):
        new = body(NewDiscount, tenant_id=tenant_id, percent=percent, **fields)
        return list(await pricing.warned(give_discount, new))

    assert await given("10") == []
    assert await given("100", effective_until=books.now + DAY) == ["free", "replaces_for_good"]
    assert await given("10", model="typo") == ["no_price", "not_served"]
    own = body(NewPrice, model="m", tenant_id=tenant_id, per_million=RATES)
    assert list(await pricing.warned(set_price, own)) == ["own_price"]
    assert await given("10") == ["own_price"]


async def test_a_discount_below_cost_is_found_when_given_when_the_list_falls_and_in_margins(books, pricing):
    await books.do(record_fixed_models, {"m": ModelDefinition("m", "weights")})
    await books.send(create_cost, model="m", per_million={"input": "0", "output": "2"})
    other, full_price = Pricing(books, await books.caller()), await books.caller()
    assert await pricing.warned(give_discount, NewDiscount(pricing.caller.tenant.id, Amount(20))) == {}
    await other.discount("20")
    cheaper = body(NewPrice, model="m", per_million=RATES | {"output": "4"})
    assert (await pricing.warned(set_price, cheaper))["below_cost"].startswith(
        "With 20% off for Acme and 1 more, the price of m is below the cost of engine in the flex tier: "
        "output sells for 1.6 and costs 2"
    )
    assert "below_cost" in await other.warned(give_discount, NewDiscount(other.caller.tenant.id, Amount(30)))
    for caller, percents in ((pricing.caller, ["20"]), (other.caller, ["30"]), (full_price, [])):
        report = await books.do(margin_report, MarginQuery(tenant_id=caller.tenant.id))
        assert [str(one.discount_percent) for one in report.warnings] == percents


async def test_a_list_change_costs_the_same_however_many_tenants_have_a_discount(books, pricing):
    async def statements_and_rows():
        statements, before = [], len(await books.all(prices, Price))
        async with books.database.write() as tx:
            event.listen(tx.connection.sync_connection, "before_execute", lambda *one: statements.append(one))
            await set_price(tx, body(NewPrice, model="m", per_million=RATES))
        return len(statements), len(await books.all(prices, Price)) - before

    await pricing.discount("10")
    await pricing.discount("20", model="m")
    few = await statements_and_rows()
    for percent in ("10", "20.0") * 5:
        await Pricing(books, await books.caller()).discount(percent)
    assert await statements_and_rows() == few == (few[0], 3)


async def test_a_discount_and_a_list_price_that_are_set_at_once_meet(books, pricing):
    for percent in range(1, 6):
        books.advance(seconds=1)
        await asyncio.gather(pricing.discount(str(percent)), books.price({"input": "100"}))
        assert await pricing.use(uncached=M) == str(100 - percent)
    await books.assert_reconciled()
