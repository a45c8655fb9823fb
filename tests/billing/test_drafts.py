"""What is reviewed is issued, what must not be issued waits, and a period covers all that it bills."""

import asyncio
from datetime import datetime

import pytest
from msgspec.structs import replace
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError
from structlog.testing import capture_logs

from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.drafts import discard_draft, draft_invoice
from saltgate.billing.invoices.issuing import finalize_invoice, void_invoice
from saltgate.billing.invoices.owed import amount_owed
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.invoices.review import change_draft, refresh_draft
from saltgate.billing.invoices.schemas import Invoice, NewInvoice
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.outbox.alerts import Alert, alerts
from tests.support.books import amounts

MILLION = 10**6
FEBRUARY, MARCH, APRIL = (f"2027-0{month}-01T00:15:00Z" for month in (2, 3, 4))


def reading(invoice):
    content = invoice_content(invoice)
    return content.parties, content.rows, content.totals, content.summaries, content.notes


def facts(invoice):
    return dict(invoice_content(invoice).facts)


async def test_a_draft_that_is_out_of_date_is_issued_only_as_drafted_or_once_refreshed(books, use):
    await books.post(use(output=MILLION))
    first = await books.draft(use.caller)
    await books.post(use(output=2 * MILLION))
    second = await books.draft(use.caller)
    await books.send(update_settings, seller={"name": "New AB"})
    await books.send(update_tenant, first.tenant_id, address="Box 1\nLund", tax_percent="25")
    assert await books.do(get_invoice, first.id) == first
    with pytest.raises(ConflictError, match=r"“Inference AB” to “New AB”.*“Box 1, Lund”.*Tax 25%, 1\.25 USD"):
        await books.do(finalize_invoice, first.id)
    issued, warnings = await books.warned(finalize_invoice, first.id, as_drafted=True)
    assert (reading(issued), warnings) == (reading(first), ["out_of_date"] * 3)

    refreshed = await books.do(refresh_draft, second.id)
    assert (amounts(refreshed), refreshed.seller.name) == ([("usage", "10"), ("tax", "2.5")], "New AB")
    with pytest.raises(ConflictError, match="changed since you reviewed"):
        await books.do(finalize_invoice, second.id, revision=second.revision)
    issued, warnings = await books.warned(finalize_invoice, second.id, revision=refreshed.revision)
    assert (reading(issued), warnings) == (reading(refreshed), [])
    assert await books.warned(finalize_invoice, second.id) == (issued, ["already_done"])
    with pytest.raises(ConflictError, match="no draft"):
        await books.do(refresh_draft, second.id)
    await books.assert_reconciled()


async def test_credit_after_drafting_pays_the_invoice_and_is_never_counted_twice(books, use):
    tenant_id, drafts = use.caller.tenant.id, []
    await books.send(credit_tenant, tenant_id, amount="1", reference="before")
    for _ in range(2):
        await books.post(use(output=MILLION))
        drafts.append(await books.draft(use.caller))
    await books.send(credit_tenant, tenant_id, amount="2", reference="after")
    issued, warnings = await books.warned(finalize_invoice, drafts[0].id)
    assert (str(issued.amount_due), str(issued.amount_remaining), warnings) == ("4", "2", ["paid_since"])
    with pytest.raises(ConflictError, match=r"5\.00 USD is due and not 4\.00 USD\. Refresh it\.$"):
        await books.do(finalize_invoice, drafts[1].id, as_drafted=True)
    again, warnings = await books.warned(draft_invoice, NewInvoice(tenant_id))
    assert (again.id, warnings) == (drafts[1].id, ["nothing_new"])
    assert (await books.do(finalize_invoice, again.id)).amount_remaining == Amount(5)
    await books.assert_reconciled()


async def test_a_purchase_order_follows_the_tenant_unless_the_draft_has_its_own(books, use):
    await books.send(update_tenant, use.caller.tenant.id, purchase_order=" PO-1 ")
    await books.post(use(output=MILLION))
    draft = await books.draft(use.caller)
    assert facts(draft)["Purchase order"] == "PO-1"
    await books.send(update_tenant, draft.tenant_id, purchase_order="PO-2")
    assert (await books.do(refresh_draft, draft.id)).purchase_order == "PO-2"
    await books.send(change_draft, draft.id, purchase_order="=PO-3")
    await books.do(refresh_draft, draft.id)
    assert facts(await books.do(finalize_invoice, draft.id))["Purchase order"] == "=PO-3"
    assert [row["purchase_order"] for row in await books.export("invoices", "csv")] == ["'=PO-3"]
    assert [row["x_PurchaseOrder"] for row in await books.export("invoices", "focus")] == ["'=PO-3"]
    with pytest.raises(IntegrityError):
        await books.do(lambda tx: tx.connection.execute(text("UPDATE invoices SET purchase_order = 'x'")))


async def test_invoices_wait_for_a_seller_and_go_out_once_there_is_one(books, use):
    await books.send(update_settings, seller={"name": None})
    await books.post(use(output=MILLION), use(datetime.fromisoformat(FEBRUARY), output=MILLION))
    with capture_logs() as logs:
        drafts = await books.close(MARCH)
    assert [(one.number, one.waits_for) for one in drafts] == [(None, "seller")] * 2
    assert [one["drafts"] for one in logs if "wait for a seller" in one["event"]] == [2]
    assert [(one.type, one.data["waits_for"]) for one in await books.all(alerts, Alert)] == [
        ("invoice.waiting", "seller")
    ] * 2
    await books.post(use(output=MILLION))
    by_hand = await books.draft(use.caller)
    await books.send(update_settings, seller={"name": "Late AB"})
    await asyncio.gather(close_months(books.database), close_months(books.database))
    now = [await books.do(get_invoice, one.id) for one in (*drafts, by_hand)]
    assert [(one.number, one.seller.name, one.waits_for) for one in now] == [
        ("INV-000001", "Late AB", None),
        ("INV-000002", "Late AB", None),
        (None, None, None),
    ]
    assert (await books.warned(finalize_invoice, by_hand.id, as_drafted=True))[1] == [
        "out_of_date",
        "no_seller",
    ]
    await books.assert_reconciled()


async def test_a_month_with_nothing_to_pay_takes_no_number_and_joins_the_next(books, use):
    await books.post(use(output=1))
    [january] = await books.close(FEBRUARY)
    assert (january.number, january.total, january.waits_for) == (None, Amount(), "charges")
    assert await books.close(MARCH) == []
    await books.post(use(output=MILLION))
    [march] = await books.close(APRIL)
    assert (march.number, march.lines[0].quantity) == ("INV-000001", MILLION + 1)
    assert facts(march)["Period"] == "15 Jan \N{EN DASH} 31 Mar 2027"
    assert await books.all(invoices, Invoice) == [march]
    await books.post(use(output=1))
    issued, warnings = await books.warned(finalize_invoice, (await books.draft(use.caller)).id)
    assert (issued.number, warnings) == ("INV-000002", ["zero_total"])
    await books.assert_reconciled()


@pytest.mark.parametrize(("fee", "waits_for"), [("0", "charges"), ("2", "seller")])
async def test_a_month_that_waits_gives_what_the_plan_includes(books, fee, waits_for):
    async def left_to_spend():
        await books.assert_reconciled()
        owed = await books.do(amount_owed, tenant_id)
        assert owed.total == owed.not_in_balance - owed.balance
        return (await books.tenant(caller)).left_to_spend

    books.now = datetime.fromisoformat("2027-01-01T00:00Z")
    await books.send(update_settings, seller={"name": None})
    plan = await books.send(create_plan, name="Team", monthly_fee=fee, included_credit="50")
    caller = await books.caller(billing="prepaid", plan_id=plan.id, tax_percent=Amount(25))
    tenant_id, price, left = caller.tenant.id, await books.price(), Amount(48)
    await books.send(credit_tenant, tenant_id, amount="60", reference="wire")
    for end in (FEBRUARY, MARCH):
        await books.post(books.record(caller, price, uncached=40 * MILLION))
        assert await left_to_spend() == left - Amount(40)
        [draft] = await books.close(end)
        assert (draft.number, draft.waits_for) == (None, waits_for)
        assert await left_to_spend() == (left := left - Amount(fee))
    await books.send(update_settings, seller={"name": "Late AB"})
    await close_months(books.database)
    assert await left_to_spend() == left
    if waits_for == "charges":
        await books.do(discard_draft, draft.id)
        assert await books.balance(caller) == "-20"
        await books.post(books.record(caller, price, uncached=MILLION))
        [draft] = await books.close(APRIL)
        await books.do(refresh_draft, draft.id)
        await books.do(finalize_invoice, draft.id)
        assert await left_to_spend() == left


@pytest.mark.parametrize("has_usage", [True, False])
async def test_what_a_void_invoice_billed_is_in_the_period_of_the_next(books, has_usage):
    plan, price = await books.send(create_plan, name="Team", monthly_fee="31"), await books.price()
    caller, made = await books.caller(plan_id=plan.id), []
    for end in (FEBRUARY, MARCH, APRIL):
        if has_usage:
            await books.post(books.record(caller, price, output=MILLION))
        made += await books.close(end)
    await books.do(void_invoice, made[1].id)
    [april] = await books.close("2027-05-01T00:15:00Z")
    assert facts(april)["Period"] == "1 Feb \N{EN DASH} 30 Apr 2027"
    rows = await books.export("invoices", "parquet")
    assert {row["invoice_period_start"] for row in rows if row["id"] == april.id} == {made[1].period_start}
    [may] = await books.close("2027-06-01T00:15:00Z")
    books.advance(days=9)
    middle = await books.invoice(caller)
    [rest] = await books.close("2027-07-01T00:15:00Z")
    assert [one.period_start for one in (may, middle, rest)] == [
        one.period_end for one in (april, may, middle)
    ]


async def test_the_statement_after_a_void_one_opens_where_that_did(books):
    caller, price, made = await books.caller(billing="prepaid"), await books.price(), []
    for paid, end in (("100", FEBRUARY), ("20", MARCH), ("30", APRIL)):
        await books.send(credit_tenant, caller.tenant.id, amount=paid, reference=end)
        await books.post(books.record(caller, price, output=MILLION))
        made += await books.close(end)
    await books.do(void_invoice, made[1].id)
    await books.post(books.record(caller, price, output=MILLION))
    [april] = await books.close("2027-05-01T00:15:00Z")
    assert april.period_start == made[1].period_start
    assert replace(april.statement, movements=[]) == replace(
        made[1].statement, movements=[], closing_balance=Amount(130)
    )
    assert [str(one.amount) for one in april.statement.movements] == ["20", "30", "-5"]
