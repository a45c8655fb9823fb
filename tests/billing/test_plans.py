from datetime import UTC, datetime, timedelta

import pytest

from saltgate.billing.accounts.plans import create_plan, update_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.invoices.drafts import discard_draft
from saltgate.billing.invoices.promotions import list_promotions
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.workers.jobs import expire_due_promotions
from tests.support.books import amounts

MILLION = 10**6
MARCH = "2027-03-01T00:15:00Z"
TEAM = {"monthly_fee": "28", "included_credit": "10", "discount_percent": "20", "minimum_spend": "50"}


@pytest.fixture
def member(books):
    async def member(**terms):
        books.now = datetime(2027, 2, 1, tzinfo=UTC)
        return await books.caller(plan_id=(await books.send(create_plan, name="Team", **terms)).id)

    return member


@pytest.mark.parametrize(
    ("usage", "lines"),
    [
        (0, {"fee": "28", "minimum": "22"}),
        (4, {"usage": "4", "fee": "28", "included_credit": "-4", "minimum": "22"}),
        (20, {"usage": "20", "fee": "28", "included_credit": "-10", "discount": "-2", "minimum": "14"}),
        (110, {"usage": "110", "fee": "28", "included_credit": "-10", "discount": "-20"}),
    ],
    ids=range(4),
)
async def test_a_month_on_a_plan(books, member, usage, lines):
    caller = await member(**TEAM)
    await books.post(books.record(caller, await books.price(), uncached=usage * MILLION))
    [invoice] = await books.close(MARCH)
    assert amounts(invoice) == list(lines.items())
    assert await books.balance(caller) == str(-invoice.total)


async def test_a_month_costs_the_same_however_it_is_cut(books, member):
    caller, price, totals = await member(**TEAM), await books.price(), []
    for _ in range(4):
        await books.post(books.record(caller, price, uncached=5 * MILLION))
        books.advance(days=5, seconds=1234)
        totals.append((await books.invoice(caller)).total)
    [last] = await books.close(MARCH)
    assert Amount.sum(totals) + last.total == Amount(50)


async def test_a_month_that_is_drafted_again_has_nothing_of_the_next(books, member):
    await books.send(update_settings, finalize_automatically=False)
    caller, price = await member(**TEAM), await books.price()
    await books.post(books.record(caller, price, books.now + timedelta(days=40), uncached=99 * MILLION))
    drafts = await books.close("2027-05-02T00:00:00Z")
    for draft in drafts[:2]:
        await books.do(discard_draft, draft.id)
    for draft in drafts[:2]:
        assert (await books.draft(caller, until=draft.period_end)).lines == draft.lines


async def test_a_change_of_plan_prorates_both(books, member):
    caller = await member(monthly_fee="28", included_credit="28")
    await books.post(books.record(caller, await books.price(), uncached=10 * MILLION))
    books.advance(days=7)
    larger = await books.send(create_plan, name="Large", monthly_fee="100")
    await books.send(update_tenant, caller.tenant.id, plan_id=larger.id)
    [invoice] = await books.close(MARCH)
    assert amounts(invoice) == [("usage", "10"), ("fee", "7"), ("included_credit", "-7"), ("fee", "75")]
    await books.send(update_tenant, caller.tenant.id, plan_id=None)
    assert [amounts(one) for one in await books.close("2027-05-01T00:15:00Z")] == [[("fee", "0.03")]]


async def test_a_plans_limits_apply_where_the_tenant_has_none(books, member):
    caller = await member(limits={"requests_per_minute": 5, "tokens_per_minute": 100})
    await books.send(update_tenant, caller.tenant.id, limits={"tokens_per_minute": 999})
    await books.send(update_plan, caller.tenant.plan_id, limits={"requests_per_minute": 7}, archived=True)
    limits = (await books.tenant(caller)).with_limits_in_force().limits
    assert (limits.requests_per_minute, limits.tokens_per_minute) == (7, 999)
    with pytest.raises(ConflictError, match="archived"):
        await books.caller(plan_id=caller.tenant.plan_id)
    with pytest.raises(InvalidInputError, match="is in USD"):
        await books.caller("EUR", plan_id=caller.tenant.plan_id)
    with pytest.raises(InvalidInputError, match="JPY has 0 decimals"):
        await books.send(create_plan, name="Yen", currency="JPY", monthly_fee="0.5")


async def test_promotional_credit_is_used_first_and_what_is_left_expires(books):
    caller, price = await books.caller(billing="prepaid"), await books.price()
    await books.send(credit_tenant, caller.tenant.id, amount="100", reference="paid")
    for reference, days in (("long", 5), ("short", 1), ("short", 1)):
        end = books.now + timedelta(days=days)
        await books.send(add_promotion, caller.tenant.id, amount="10", reference=reference, expires_at=end)
    await books.post(books.record(caller, price, uncached=13 * MILLION))
    remaining = await books.do(list_promotions, caller.tenant.id)
    assert {one.reference: str(one.remaining) for one in remaining} == {"short": "0", "long": "7"}
    assert await books.balance(caller) == "107"
    books.advance(days=5)
    await expire_due_promotions(books.database)
    assert await books.balance(caller) == "100"
    await books.post(books.record(caller, price, uncached=2 * MILLION))
    [statement] = await books.close(MARCH)
    assert amounts(statement) == [("usage", "15"), ("promotion", "-13")]
    assert str(statement.statement.closing_balance) == await books.balance(caller) == "98"
