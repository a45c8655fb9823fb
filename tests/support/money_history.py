"""A random history of all that moves money. Each step is done to the books, and to the model of them."""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from fractions import Fraction

from msgspec.structs import replace

from saltgate.billing.accounting.query import ReportQuery
from saltgate.billing.accounting.summary import month_summary
from saltgate.billing.accounting.usage_totals import update_usage_totals
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.contracts import commitments, fixed_charges
from saltgate.billing.invoices.credit_notes import create_credit_note, reverse_credit_note
from saltgate.billing.invoices.drafts import discard_draft
from saltgate.billing.invoices.issuing import finalize_invoice, void_invoice
from saltgate.billing.invoices.reversing import reverse_payment, reverse_promotion
from saltgate.billing.invoices.review import refresh_draft
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice, write_off
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment, payments_of
from saltgate.billing.ledger.promotions import Promotion, add_promotion, promotions
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.prices.discounts import create_discount, end_discount
from saltgate.billing.prices.endings import end_price
from saltgate.billing.prices.repository import whole_book
from saltgate.billing.workers.jobs import expire_due_promotions
from tests.support.money_model import PLACES, Account, Dated, Months, name_of, quarter_of

ZONES = "UTC", "America/New_York", "Asia/Kathmandu", "Pacific/Kiritimati", "Etc/GMT+12"
_RATES = "input", "output", "cache_read"
_STATE = "status", "amount_remaining", "settlements", "settled_as", "due_at", "paid_at", "voided_at"


@dataclass(kw_only=True)
class Customer(Account):
    """`payments`, `write_offs` and `notes` are those that stand, by id.

    What a credit note replaces of write-offs is a negative one, under the note's id.
    """

    caller: object
    is_promoted: bool
    is_punctual: bool
    drafted_credit: Fraction = Fraction()
    payments: dict = field(default_factory=dict)
    write_offs: dict = field(default_factory=dict)
    notes: dict = field(default_factory=dict)

    @property
    def id(self):
        return self.caller.tenant.id


class History:
    """`states` has the invoices after each step, and `summaries` each month as it was first seen over."""

    def __init__(self, books, seed):
        self.books, self.chance = books, random.Random(seed)
        self.customers, self.records, self.states, self.summaries = {}, [], [], {}
        self.months = Months(self.chance.choice(ZONES))
        self.first_month = self.months.of(books.now)
        self._seen, self._expired = {}, {}

    async def run(self, steps):
        chance, list_prices = self.chance, {currency: [] for currency in PLACES}
        await self.books.send(update_settings, timezone=self.months.zones[0])
        for currency in ("USD", *PLACES):
            tax, billing = Amount(chance.choice([0, 19])), chance.choice(["postpaid", "prepaid"])
            caller = await self.books.caller(currency, billing=billing, tax_percent=tax)
            traits = {"is_promoted": chance.random() < 0.4, "is_punctual": chance.random() < 0.4}
            one = self.customers[caller.tenant.id] = Customer(
                currency, list_prices[currency], caller=caller, **traits
            )
            await self._price(one.list_prices, currency=currency)
            await self.change_plan(one)
        weights = {self.use: 12, self.act_on_an_invoice: 9, self.wait: 4, self.draft: 4, self.reverse: 3}
        weights |= dict.fromkeys([self.reprice, self.discount, self.charge, self.commit, self.promote], 2)
        weights |= dict.fromkeys([self.change_plan, self.credit, self.refund, self.write_off, self.set], 1.5)
        for step in chance.choices(list(weights), list(weights.values()), k=steps):
            with suppress(ConflictError, InvalidInputError):
                await step(chance.choice(list(self.customers.values())))
            await self._look()
            self.books.advance(seconds=chance.choice([0, 1, 700]))

    async def finish(self):
        """Invoice all that there is, and return the invoices."""
        self.books.advance(days=70)
        await self._run_jobs()
        for invoice in await self._look():
            if invoice.status == "draft":
                await self.books.do(refresh_draft, invoice.id)
                await self.books.do(finalize_invoice, invoice.id)
        return await self._look()

    async def use(self, one):
        books, chance = self.books, self.chance
        late = 0 if one.is_punctual else chance.choice([0, 0, 1, 1000, 40 * 86_400])
        at = max(books.now - timedelta(seconds=late), one.caller.tenant.created_at)
        tokens = {name: chance.choice([0, 1, chance.randrange(10**7)]) for name in (*_RATES, "5m", "1h")}
        counts = {"uncached": tokens["input"], "cache_read": tokens["cache_read"], "output": tokens["output"]}
        writes = {ttl: tokens[ttl] for ttl in ("5m", "1h") if tokens[ttl]}
        price = (await books.do(whole_book)).in_force("m", one.caller.tenant, at)
        self.records.append(record := books.record(one.caller, price, at, cache_write=writes, **counts))
        assert record.cost.fraction == one.use(tokens, at, books.now)
        await books.post(record, chance.choice(self.records))  # and one again

    async def wait(self, _):
        """For some hours, or until about the month's end, where time zones and late usage matter most."""
        end = self.months.end(self.months.of(self.books.now))
        near_the_end = end + timedelta(seconds=self.chance.choice([-1, 0, 3600]))
        self.books.now = self.chance.choice([near_the_end, self._later(1, 100, 400, 1500)])
        if (last := self.months.of(self.books.now) - 1) not in self.summaries:
            self.summaries[last] = await self.books.do(month_summary, ReportQuery(month=name_of(last)))
        await self._run_jobs()

    async def reprice(self, one):
        if (action := self.chance.randrange(3)) == 0:
            await self._price(one.list_prices, currency=one.currency)
        elif action == 1 or not one.prices:
            await self._price(one.prices, tenant_id=one.id)
        else:
            await self._end(end_price, one.prices[-1])

    async def discount(self, one):
        if one.discounts and self.chance.random() < 0.5:
            await self._end(end_discount, one.discounts[-1])
        else:
            percent = self.chance.randrange(1, 60)
            made = await self.books.send(create_discount, tenant_id=one.id, percent=percent)
            one.discounts.append(Dated(made.id, percent, self.books.now))

    async def change_plan(self, one):
        chance, now = self.chance, quarter_of(self.books.now)
        names = "monthly_fee", "included_credit", "minimum_spend"
        terms = {name: self._amount(one) for name in names if chance.random() < 0.5}
        percents = sorted(chance.sample(range(50), 3))
        starts = sorted(chance.sample(range(1, 60), chance.choice([0, 1, 2, 2])))
        bands = [{"from_usage": at, "percent": off} for at, off in zip(starts, percents[1:], strict=False)]
        mode = chance.choice(["graduated", "volume"]) if bands else "graduated"
        terms |= {"discount_percent": percents[0], "discount_bands": bands, "discount_mode": mode}
        plan = await self.books.send(create_plan, name="Plan", currency=one.currency, **terms)
        joins = chance.random() < 0.8
        await self.books.send(update_tenant, one.id, plan_id=plan.id if joins else None)
        for earlier in one.subscriptions:
            earlier.end = min(earlier.end, now)
        one.subscriptions += [Dated(plan.id, terms, now)] * joins

    async def charge(self, one):
        books, chance = self.books, self.chance
        if not one.charges or chance.random() < 0.5:
            kind, start = chance.choice(["one_off", "recurring"]), self._later(0, 0, 300)
            price, count = self._amount(one), chance.randint(1, 3)
            terms = {"kind": kind, "unit_amount": price, "quantity": count, "starts_at": start}
            made = await books.send(fixed_charges.create_fixed_charge, one.id, description="GPU", **terms)
            one.charges.append(Dated(made.id, (kind, Fraction(price) * count), quarter_of(start)))
        elif (charge := chance.choice(one.charges)).terms[0] == "recurring" and chance.random() < 0.7:
            end = self._later(-200, 0, 500)
            await books.send(fixed_charges.end_fixed_charge, charge.id, ends_at=end)
            charge.end = quarter_of(end)
        else:
            await books.send(fixed_charges.withdraw_fixed_charge, charge.id, reason="Mistake")
            one.charges.remove(charge)

    async def commit(self, one):
        books, amount, months = self.books, self._amount(one, 400), self.chance.randint(1, 3)
        if not one.commitments or (action := self.chance.randrange(4)) < 2:
            first = self.months.of(books.now) - self.chance.randrange(2)
            terms = {"amount": amount, "months": months, "first_month": name_of(first)}
            made = await books.send(commitments.create_commitment, one.id, **terms)
            one.commitments[made.id] = Fraction(amount), range(first, first + months)
        elif (chosen := self.chance.choice(list(one.commitments))) and action == 2:
            await books.send(
                commitments.update_commitment, chosen, amount=amount, months=months, reason="Typo"
            )
            first = one.commitments[chosen][1][0]
            one.commitments[chosen] = Fraction(amount), range(first, first + months)
        else:
            await books.send(commitments.cancel_commitment, chosen, reason="Mistake")
            del one.commitments[chosen]

    async def promote(self, _):
        if promoted := [one for one in self.customers.values() if one.is_promoted]:
            one, amount = self.chance.choice(promoted), f"{self.chance.randrange(1, 10**6)}e-4"
            terms = {
                "amount": amount,
                "reference": self._reference(),
                "expires_at": self._later(1, 200, 2000),
            }
            await self.books.send(add_promotion, one.id, **terms)
            one.enter(self.books.now, uninvoiced_promotions=Fraction(amount))

    async def credit(self, one):
        amount = self.chance.choice([self._amount(one, 300), f"{self.chance.randrange(1, 10**6)}e-4"])
        entry = await self.books.send(credit_tenant, one.id, amount=amount, reference=self._reference())
        one.payments[entry.id] = Fraction(amount)
        one.enter(self.books.now, paid=Fraction(amount))

    async def refund(self, one):
        """As Stripe's webhook enters one."""
        amount, kind = self._amount(one), self.chance.choice(["refund", "dispute"])
        await self.books.do(
            enter_payment, one.id, PaymentEntry(kind, -Amount(amount), self._reference(), "stripe")
        )
        one.enter(self.books.now, refunded=Fraction(amount))

    async def write_off(self, one):
        amount = self._amount(one, 20)
        entry = await self.books.send(write_off, one.id, amount=amount, reference=self._reference())
        one.write_offs[entry.id] = self.books.now, Fraction(amount)
        one.enter(self.books.now, written_off=Fraction(amount))

    async def reverse(self, _):
        books, standing = self.books, [(reverse_promotion, None, made) for made in self._expired]
        for one in self.customers.values():
            standing += [(reverse_credit_note, one, made) for made in one.notes]
            entered = [made for made in (*one.payments, *one.write_offs) if made not in one.notes]
            standing += [(reverse_payment, one, made) for made in entered]
        for job, one, made in self.chance.sample(standing, min(len(standing), 1)):
            await books.send(job, made, reason="Mistake")
            if one:
                (total, tax), (_, lost) = one.notes.pop(made, (0, 0)), one.write_offs.pop(made, (None, 0))
                paid = one.payments.pop(made, 0)
                one.enter(books.now, reversed=paid, credited=-total, tax=tax, written_off=-lost)

    async def set(self, _):
        settings = {"finalize_automatically": self.chance.random() < 0.7}
        if self._seen:  # before the first invoice, a zone may apply at once
            settings["timezone"] = self.chance.choice(ZONES)
            self.months.move(settings["timezone"], self.books.now)
        await self.books.send(update_settings, **settings)

    async def draft(self, one):
        until = self.chance.choice([None, self._later(-self.chance.randrange(200))])
        draft = await self.books.draft(one.caller, until=until)
        if self.chance.random() < 0.5:
            await self.books.do(finalize_invoice, draft.id)

    async def act_on_an_invoice(self, _):
        if not (recent := [one for one in await self._look() if one.status != "void"][-6:]):
            return
        invoice, books = self.chance.choice(recent), self.books
        one = self.customers[invoice.tenant_id]
        part = self.chance.choice([None, self._amount(one)])
        if invoice.status == "draft":
            job = self.chance.choice([finalize_invoice, finalize_invoice, refresh_draft, discard_draft])
            await books.do(job, invoice.id)
        elif (action := self.chance.randrange(4)) == 0:
            await books.do(void_invoice, invoice.id)
        elif action == 1:
            await self._credit_invoice(one, invoice, part)
        elif invoice.status == "finalized":
            await books.send(pay_invoice, invoice.id, amount=part)
            amount = Fraction(part) if part else invoice.amount_remaining.fraction
            one.payments[(await books.do(payments_of, one.id))[0].id] = amount
            one.enter(books.now, paid=amount)

    async def _credit_invoice(self, one, invoice, amount):
        note = await self.books.send(create_credit_note, invoice.id, amount=amount, reason="Goodwill")
        total, tax = one.notes[note.id] = Fraction(amount or note.total.fraction), note.tax.fraction
        written_off = sum(amount for at, amount in one.write_offs.values() if at >= invoice.period_start)
        replaced = max(min(total - invoice.amount_remaining.fraction, written_off), 0)
        one.write_offs[note.id] = self.books.now, -replaced
        one.enter(self.books.now, credited=total, tax=-tax, written_off=-replaced)

    async def _run_jobs(self):
        for job in (expire_due_promotions, close_months, update_usage_totals):
            await job(self.books.database)

    async def _look(self):
        """Enter the invoices that were issued or voided and the credit that expired since the last look."""
        now, found = self.books.now, await self.books.all(invoices, Invoice)
        for invoice in (one for one in found if one.number):
            before, one = self._seen.get(invoice.id), self.customers[invoice.tenant_id]
            if before is None:
                one.enter(now, billed=invoice.total.fraction, **_taken_by(invoice, 1))
            else:
                assert replace(invoice, **{name: getattr(before, name) for name in _STATE}) == before
            if invoice.status == "void" and not (before and before.status == "void"):
                one.enter(now, voided=invoice.total.fraction, **_taken_by(invoice, -1))
            self._seen[invoice.id] = invoice
        for one in self.customers.values():
            waiting = (draft for draft in found if draft.tenant_id == one.id and draft.waits_for)
            credit = sum(max(it.paid_usage.fraction - max(it.subtotal.fraction, 0), 0) for it in waiting)
            one.enter(now, uninvoiced_usage=one.drafted_credit - credit)
            one.drafted_credit = credit
        for promotion in await self.books.all(promotions, Promotion):
            before, after = self._expired.get(promotion.id, 0), (promotion.expired or Amount()).fraction
            self.customers[promotion.tenant_id].enter(now, uninvoiced_promotions=before - after)
            self._expired[promotion.id] = after
        self.states.append((now, found))
        return found

    async def _price(self, timeline, **whose):
        rates = {name: f"{self.chance.randrange(1, 10**5)}e-4" for name in _RATES}
        writes = {ttl: f"{self.chance.randrange(1, 10**3)}e-2" for ttl in ("5m", "1h")}
        price = await self.books.price(rates | {"cache_write": writes}, **whose)
        timeline.append(Dated(price.id, rates | writes, self.books.now))

    async def _end(self, job, entry):
        end = self._later(0, 100)
        await self.books.send(job, entry.id, at=end)
        entry.end = end

    def _later(self, *hours):
        return self.books.now + timedelta(hours=self.chance.choice(hours))

    def _amount(self, one, most=60):
        places = PLACES[one.currency]
        return f"{self.chance.randrange(1, most * 10**places)}e-{places}"

    def _reference(self):
        return str(self.chance.random())


def _taken_by(invoice, sign):
    taken = {"uninvoiced_usage": -invoice.usage_cost, "uninvoiced_promotions": -invoice.promotion_used}
    return {figure: sign * amount.fraction for figure, amount in (taken | {"tax": invoice.tax}).items()}
