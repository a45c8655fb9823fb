from datetime import UTC, datetime

import pytest

from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.invoices.repricing import reprice_last_month
from saltgate.billing.invoices.reservations import reservation_uses
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.prices.importing.schemas import ImportOptions
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from tests.support.books import amounts

MILLION = 10**6
MARCH = "2027-03-01T00:15:00Z"


async def test_each_tier_has_its_own_lines_and_no_discount_on_writes(books):
    books.now = datetime(2027, 2, 1, tzinfo=UTC)
    caller, price = await books.caller(), await books.price(tier_multipliers={"flex": "0.6"})
    counts = {"uncached": MILLION, "cache_read": MILLION, "cache_write": {"1h": MILLION}, "output": MILLION}
    tiers = "default", "priority", "flex", "batch", "reserved"
    await books.post(*(books.record(caller, price, tier=tier, **counts) for tier in tiers))
    [invoice] = await books.close(MARCH)
    by_tier = {tier: [str(line.amount) for line in invoice.lines if line.tier == tier] for tier in tiers}
    assert by_tier == {
        "default": ["1", "0.1", "2", "5"],
        "priority": ["2", "0.2", "4", "10"],
        "flex": ["0.6", "0.06", "2", "3"],
        "batch": ["0.5", "0.05", "2", "2.5"],
        "reserved": ["0", "0", "2", "0"],
    }
    assert "m, output, flex" in [line.description for line in invoice.lines]
    assert (await books.report()).totals.cost == invoice.total == -(await books.tenant(caller)).balance
    await books.assert_reconciled()
    dearer = await books.price(tier_multipliers={"flex": None, "priority": "3"})
    [bill] = (await books.do(reprice_last_month, [dearer])).bills
    assert str(bill.after - bill.before) == "10.54"


@pytest.mark.parametrize("multiplier", ["100.5", "0.00001"])
async def test_a_multiplier_is_bounded(books, multiplier):
    with pytest.raises(InvalidInputError, match=r"tier_multipliers\.flex"):
        await books.price(tier_multipliers={"flex": multiplier})


async def test_an_imported_price_keeps_the_multipliers_of_the_one_before(books):
    before = await books.price(tier_multipliers={"flex": None, "batch": "0.7"})
    table = read_table(b"model,input,output,cache_read\nm,3,4,1\n")
    [imported] = (await books.do(import_prices, table, ImportOptions())).prices
    assert imported.price.tier_multipliers == before.tier_multipliers


@pytest.mark.parametrize(("millions", "cheaper"), [(13, "pay_as_you_go"), (15, "reserved")])
async def test_a_reservation_is_prorated_and_compared_with_paying_as_you_go(books, millions, cheaper):
    books.now = datetime(2027, 2, 1, tzinfo=UTC)
    plan = await books.send(create_plan, name="Sure", reserved_tokens_per_minute=1000, reservation_fee="28")
    caller, price = await books.caller(plan_id=plan.id), await books.price()
    assert caller.tenant.reserved_tokens_per_minute == 1000
    await books.post(
        books.record(caller, price, tier="reserved", uncached=millions * MILLION),
        books.record(caller, price, output=MILLION),
    )
    books.advance(days=14)
    assert (await books.send(update_tenant, caller.tenant.id, plan_id=None)).reserved_tokens_per_minute == 0
    [invoice] = await books.close(MARCH)
    assert amounts(invoice) == [("usage", "5"), ("usage", "0"), ("reservation", "14")]
    [use] = await books.do(reservation_uses, caller.tenant.id)
    assert (use.reserved_tokens, use.used_tokens, use.overflow_tokens) == (
        14 * 1440 * 1000,
        millions * MILLION,
        MILLION,
    )
    assert (str(use.fee), str(use.pay_as_you_go), use.cheaper) == ("14", str(millions), cheaper)
    await books.assert_reconciled()


async def test_a_fee_without_reserved_tokens_is_refused(books):
    with pytest.raises(InvalidInputError, match="reserved_tokens_per_minute"):
        await books.send(create_plan, name="Odd", reservation_fee="5")
