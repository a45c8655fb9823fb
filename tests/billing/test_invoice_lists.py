from collections import defaultdict

import pytest

from saltgate.billing.accounts.schemas import NewTenant, TenantChange
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.invoices.listing import InvoiceFilter, invoice_totals, list_credit_notes, list_invoices
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import create_tenant, update_tenant

MILLION = 10**6


async def test_each_filter_gives_the_same_in_the_list_the_totals_and_the_export(books):
    await books.send(update_settings, timezone="Asia/Tokyo")
    callers = await books.caller(tax_percent=Amount(20)), await books.caller("EUR")
    prices, made = (await books.price(), await books.price(currency="EUR")), []
    for millions, end in ((1, "2027-01-31T15:15:00Z"), (2, "2027-02-28T15:15:00Z")):
        for caller, price in zip(callers, prices, strict=True):
            await books.post(books.record(caller, price, output=millions * MILLION))
        made.append({one.currency: one for one in await books.close(end)})
    await books.send(create_credit_note, made[0]["USD"].id, reason="Outage", amount="1.2")
    await books.do(void_invoice, made[0]["EUR"].id)
    await books.draft(callers[1])

    for filters, documents, nets in (
        ({}, 5, {"EUR": "10", "USD": "16.8"}),
        ({"month": "2027-02"}, 2, {"EUR": "0", "USD": "6"}),
        ({"month": "2027-03"}, 3, {"EUR": "10", "USD": "10.8"}),
        ({"month": "2027-01", "by": "period"}, 3, {"EUR": "0", "USD": "4.8"}),
        ({"month": "2027-03", "by": "voided"}, 1, {"EUR": "0"}),
        ({"month": "2027-01"}, 0, {}),
        ({"currency": "EUR"}, 2, {"EUR": "10"}),
        ({"tenant_id": callers[0].tenant.id, "status": "finalized"}, 3, {"USD": "16.8"}),
        ({"status": "draft"}, 1, {"EUR": "5"}),
        ({"status": "draft", "drafts": False}, 0, {}),
    ):
        wanted, exported = InvoiceFilter(**{"status": "issued"} | filters), defaultdict(Amount)
        pages = [await books.do(fetch, PageRequest(), wanted) for fetch in (list_invoices, list_credit_notes)]
        rows = await books.export("invoices", "csv", tenant_id=wanted.tenant_id, invoices=wanted)
        for row in rows:
            exported[row["currency"]] += Amount(row["amount"])
        totals = {
            one.currency: one.net.total + one.drafts.total for one in await books.do(invoice_totals, wanted)
        }
        listed = {one.id for page in pages for one in page.data}
        assert ({row["id"] for row in rows}, len(listed)) == (listed, documents), filters
        assert totals == exported == {currency: Amount(net) for currency, net in nets.items()}, filters
    assert "draft" not in {row["status"] for row in await books.export("invoices", "csv")}
    with pytest.raises(InvalidInputError, match="such as 2027-01"):
        await books.do(invoice_totals, InvoiceFilter(month="January"))


async def test_a_tenant_with_anothers_name_or_no_price_gets_a_warning(books):
    await books.price()
    for name, currency, expected in (
        ("Åbo 100% AB", "USD", []),
        ("Åbo 100 AB", "USD", []),
        ("åBO  100%ab", "USD", ["duplicate_name"]),
        ("Other", "EUR", ["unpriced_currency"]),
    ):
        tenant, warnings = await books.warned(create_tenant, NewTenant(name, currency))
        assert warnings == expected, name
    for name, expected in (("OTHER", []), ("åbo 100 ab", ["duplicate_name"]), ("åbo 100 ab", [])):
        assert (await books.warned(update_tenant, tenant.id, TenantChange(name)))[1] == expected, name
