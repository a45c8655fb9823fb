from collections import Counter
from datetime import timedelta
from decimal import Decimal

import pytest

from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.exports import focus, invoices, parquet, usage
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.operations.tenants import update_tenant

FORMATS = "csv", "jsonl", "parquet", "focus"
MANDATORY_IN_FOCUS = {
    *("BilledCost", "BillingAccountId", "BillingAccountName", "BillingCurrency", "BillingPeriodStart"),
    *("BillingPeriodEnd", "ChargeCategory", "ChargeClass", "ChargeDescription", "ChargePeriodStart"),
    *("ChargePeriodEnd", "ContractedCost", "EffectiveCost", "InvoiceIssuerName", "ListCost"),
    *("PricingQuantity", "PricingUnit", "ProviderName", "PublisherName", "ServiceCategory", "ServiceName"),
}


async def test_a_record_is_exact_in_every_format(books, use):
    price = await books.price({"input": "0.000000000000000001"})
    await books.post(record := books.record(use.caller, price, uncached=1, cache_write={"5m": 16, "1h": 32}))
    [as_csv], [as_json], [as_parquet] = [await books.export("usage", name) for name in FORMATS[:3]]
    assert as_csv == {name: "" if one is None else str(one) for name, one in as_json.items()} | {
        "estimated": "false"
    }
    assert (as_json["cost"], as_json["created_at"]) == ("0.000084000000000000000001", "2027-01-15T12:00:00Z")
    assert dict(pair.split("=") for pair in as_csv["cache_write_by_ttl"].split()) == {"5m": "16", "1h": "32"}
    assert as_parquet == as_json | {
        "cost": record.cost.decimal,
        "created_at": books.now,
        "finished_at": books.now,
    }


async def test_the_range_is_half_open_across_batches(books, use, monkeypatch):
    for module, name in ((usage, "BATCH"), (focus, "BATCH"), (parquet, "_ROWS_IN_A_GROUP")):
        monkeypatch.setattr(module, name, 4)
    start = books.now
    moments = [start + timedelta(minutes=5 * step) for step in range(-1, 19)]
    await books.post(*(use(at, output=10**6) for at in moments))
    await books.post(books.record(await books.caller(), use.price, output=1))
    books.advance(days=1)
    selection = {"tenant_id": use.caller.tenant.id, "start": start, "end": moments[-1]}
    for name in FORMATS:
        rows = await books.export("usage", name, **selection)
        assert sum(Decimal(row.get("cost") or row["BilledCost"]) for row in rows) == 18 * 5
        assert await books.export("usage", name, start=books.now) == []


async def test_what_a_spreadsheet_would_run_stays_text(books, use):
    await books.post(use(output=10**6))
    names = {"=1+1": "'=1+1", "@SUM(A1)": "'@SUM(A1)", "-2": "'-2", 'a;"+1': "a;'\"+1", 'A, "B"': 'A, "B"'}
    for name, shown in names.items():
        await books.send(update_tenant, use.caller.tenant.id, name=name)
        assert (await books.export("usage", "csv"))[0]["tenant_name"] == shown
        assert (await books.export("usage", "focus"))[0]["BillingAccountName"] == shown
        assert (await books.export("usage", "jsonl"))[0]["tenant_name"] == name
    await books.send(create_credit_note, (await books.invoice(use.caller)).id, reason="=HYPERLINK(1)")
    last = (await books.export("invoices", "csv"))[-1]
    assert (last["description"], last["amount"]) == ("'=HYPERLINK(1)", "-5")


@pytest.mark.parametrize("file_format", ["csv", "focus"])
async def test_each_documents_rows_sum_to_it(books, file_format, monkeypatch):
    monkeypatch.setattr(invoices, "_DOCUMENTS_AT_ONCE", 1)
    plan = await books.send(create_plan, name="Team", monthly_fee="31", discount_percent="10")
    caller, price = await books.caller(plan_id=plan.id, tax_percent=Amount(19)), await books.price()
    await books.post(books.record(caller, price, uncached=1_234_567, cache_read=7_654_321))
    books.advance(days=3)
    await books.do(void_invoice, (await books.invoice(caller)).id)
    invoice = await books.invoice(caller)
    await books.send(create_credit_note, invoice.id, reason="Outage", amount="1")
    books.advance(days=1)
    await books.draft(caller)
    sums, rows = Counter(), await books.export("invoices", file_format)
    for row in rows:
        sums[row.get("number") or row["InvoiceId"]] += Decimal(row.get("amount") or row["BilledCost"])
    expected = {"INV-000002": invoice.total.decimal, "CN-000001": -1}
    if file_format == "focus":
        assert all(
            row[name]
            for row in rows
            for name in MANDATORY_IN_FOCUS - {"ChargeClass", "PricingQuantity", "PricingUnit"}
        )
        for row in (row for row in rows if row["ChargeCategory"] in ("Usage", "Purchase")):
            assert Decimal(row["PricingQuantity"]) * Decimal(row["ListUnitPrice"]) == Decimal(row["ListCost"])
    assert dict(sums) == (expected if file_format == "focus" else expected | {"INV-000001": 0})
    assert await books.export("invoices", file_format, start=books.now) == []
