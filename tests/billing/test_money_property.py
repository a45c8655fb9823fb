"""Random histories, checked with plain fractions against what the exports say. MONEY_SEEDS tries more."""

import os
import random
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from fractions import Fraction

import pytest
from msgspec.structs import replace

from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import decimal_places
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.drafts import discard_draft
from saltgate.billing.invoices.issuing import finalize_invoice, void_invoice
from saltgate.billing.invoices.review import refresh_draft
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.workers.jobs import expire_due_promotions

ZONES = "UTC", "America/New_York", "Asia/Kathmandu", "Pacific/Kiritimati"
MONEY = "credit", "payment", "write_off"


def total(values):
    return sum(Fraction(str(value)) for value in values)


def without_state(invoice):
    return replace(invoice, status="", amount_remaining=None, paid_at=None, voided_at=None)


class History:
    def __init__(self, books, seed):
        self.books, self.chance = books, random.Random(seed)
        self.callers, self.prices, self.records, self.first_seen = [], {}, [], {}

    async def run(self, steps):
        chance = self.chance
        for currency in ("USD", "JPY", "KWD"):
            terms = {
                "billing": chance.choice(["postpaid", "prepaid"]),
                "tax_percent": Amount(chance.choice([0, 19])),
            }
            self.callers.append(caller := await self.books.caller(currency, **terms))
            await self.reprice(caller)
        weights = {self.use: 8, self.wait: 4, self.act_on_an_invoice: 5, self.draft: 3, self.change_plan: 2}
        weights |= dict.fromkeys([self.reprice, self.credit, self.promote, self.change_settings], 1)
        for step in chance.choices(list(weights), list(weights.values()), k=steps):
            with suppress(ConflictError, InvalidInputError):
                await step(chance.choice(self.callers))
            self.books.advance(seconds=chance.choice([0, 1, 700]))
            await self.look()

    async def finish(self):
        self.books.advance(days=70)
        await expire_due_promotions(self.books.database)
        await close_months(self.books.database)
        for invoice in await self.look():
            if invoice.status == "draft":
                await self.books.do(refresh_draft, invoice.id)
                await self.books.do(finalize_invoice, invoice.id)
        return await self.look()

    async def look(self):
        found = await self.books.all(invoices, Invoice)
        for invoice in (without_state(one) for one in found if one.number):
            assert self.first_seen.setdefault(invoice.number, invoice) == invoice
        return found

    async def use(self, caller):
        def count():
            return self.chance.choice([0, 1, self.chance.randrange(10**7)])

        late = self.chance.choice([0, 0, 0, 1, 1000, 40 * 86_400])
        at = max(self.books.now - timedelta(seconds=late), caller.tenant.created_at)
        price = max(
            (one for one in self.prices[caller.key.id] if one.created_at <= at), key=lambda one: one.id
        )
        counts = {"uncached": count(), "cache_read": count(), "output": count()}
        writes = {ttl: tokens for ttl in ("5m", "1h") if (tokens := count())}
        self.records.append(self.books.record(caller, price, at, cache_write=writes, **counts))
        await self.books.post(self.records[-1], self.chance.choice(self.records))  # and one again

    async def wait(self, _):
        self.books.advance(hours=self.chance.choice([1, 100, 400, 1500]))
        await expire_due_promotions(self.books.database)
        await close_months(self.books.database)

    async def reprice(self, caller):
        rates = {name: f"{self.chance.randrange(1, 10**5)}e-4" for name in ("input", "output", "cache_read")}
        price = await self.books.price(rates, tenant_id=caller.tenant.id)
        self.prices.setdefault(caller.key.id, []).append(price)

    async def credit(self, caller):
        await self.books.send(
            credit_tenant, caller.tenant.id, amount=self.amount(4), reference=self.reference()
        )

    async def promote(self, caller):
        end = self.books.now + timedelta(hours=self.chance.choice([1, 200, 1000]))
        terms = {"amount": self.amount(4), "reference": self.reference(), "expires_at": end}
        await self.books.send(add_promotion, caller.tenant.id, **terms)

    async def change_plan(self, caller):
        currency = caller.tenant.currency
        names = "monthly_fee", "included_credit", "minimum_spend", "discount_percent"
        terms = {name: self.amount(decimal_places(currency)) for name in names if self.chance.random() < 0.7}
        plan = await self.books.send(create_plan, name="Plan", currency=currency, **terms)
        await self.books.send(
            update_tenant, caller.tenant.id, plan_id=self.chance.choice([plan.id] * 3 + [None])
        )

    async def change_settings(self, _):
        settings = {
            "timezone": self.chance.choice(ZONES),
            "finalize_automatically": self.chance.random() < 0.7,
        }
        await self.books.send(update_settings, **settings)

    async def draft(self, caller):
        until = self.chance.choice([None, self.books.now - timedelta(hours=self.chance.randrange(200))])
        await self.books.draft(caller, until=until)

    async def act_on_an_invoice(self, _):
        if not (recent := (await self.look())[-4:]):
            return
        invoice, books = self.chance.choice(recent), self.books
        part = self.chance.choice([None, self.amount(decimal_places(invoice.currency))])
        if invoice.status == "draft":
            await books.do(
                self.chance.choice([finalize_invoice, finalize_invoice, refresh_draft, discard_draft]),
                invoice.id,
            )
        elif (action := self.chance.randrange(3)) == 0:
            await books.do(void_invoice, invoice.id)
        elif action == 1:
            await books.send(pay_invoice, invoice.id, amount=part)
        else:
            await books.send(create_credit_note, invoice.id, amount=part, reason="Goodwill")

    def amount(self, places):
        return f"{self.chance.randrange(1, 60 * 10**places)}e-{places}"

    def reference(self):
        return str(self.chance.random())


@pytest.mark.parametrize("seed", range(int(os.environ.get("MONEY_SEEDS", "4"))))
async def test_the_books_add_up(books, seed):
    history = History(books, f"{seed} {books.url[:6]}")
    await history.run(70)
    issued = await history.finish()
    entries = await books.all(ledger_entries, LedgerEntry)
    assert sorted(one.number for one in issued) == [f"INV-{number + 1:06}" for number in range(len(issued))]
    live = [one for one in issued if one.status != "void"]

    usage = await books.export("usage", "jsonl")
    assert sorted(row["request_id"] for row in usage) == sorted(record.id for record in history.records)
    assert {row["invoice_number"] for row in usage if row["cost"] != "0"} <= {one.number for one in live}
    for invoice in live:
        its = [row for row in usage if row["invoice_number"] == invoice.number]
        assert total(row["cost"] for row in its) == invoice.usage_cost.fraction
        for name in ("uncached", "cache_read", "cache_write", "output"):
            billed = sum(line.quantity for line in invoice.lines if line.meter == name)
            assert sum(row[f"{name}_tokens"] for row in its) == billed
        assert total(line.amount for line in invoice.lines) == invoice.total.fraction
        unit = Fraction(1, 10 ** decimal_places(invoice.currency))
        assert {line.amount.fraction % unit for line in invoice.lines} <= {0}

    for caller in history.callers:
        theirs, accounts = [one for one in entries if one.tenant_id == caller.tenant.id], Counter()
        for entry in theirs:
            accounts.update({entry.credit: entry.amount.fraction, entry.debit: -entry.amount.fraction})
        balance = Fraction(await books.balance(caller))
        assert balance + sum(amount for name, amount in accounts.items() if name != "tenant") == 0
        charged = total(one.amount for one in theirs if one.kind == "usage")
        billed = total(one.change for one in theirs if one.kind in MONEY) - balance
        remaining = total(one.amount_remaining for one in live if one.tenant_id == caller.tenant.id)
        assert not remaining or remaining < -balance + Fraction(
            1, 10 ** decimal_places(caller.tenant.currency)
        )
        for file_format in ("csv", "jsonl", "parquet", "focus"):
            for dataset, column, expected in (("usage", "cost", charged), ("invoices", "amount", billed)):
                rows = await books.export(dataset, file_format, tenant_id=caller.tenant.id)
                assert (
                    total(row["BilledCost" if file_format == "focus" else column] for row in rows) == expected
                )
    await books.assert_reconciled()
