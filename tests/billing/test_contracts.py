"""Discount bands, commitments and fixed charges. A million input tokens cost 1."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest

from saltgate.billing.accounts.contracts import fixed_charges
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.invoices.contracts.balances import contract_balance
from saltgate.billing.invoices.contracts.commitments import (
    cancel_commitment,
    create_commitment,
    get_commitment,
    update_commitment,
)
from saltgate.billing.invoices.contracts.fixed_charges import (
    create_fixed_charge,
    end_fixed_charge,
    withdraw_fixed_charge,
)
from saltgate.billing.invoices.credit_notes import create_credit_note, reverse_credit_note
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.drafts import discard_draft, preview_invoice
from saltgate.billing.invoices.issuing import finalize_invoice, void_invoice
from saltgate.billing.invoices.plan_corrections import correct_plan
from saltgate.billing.invoices.repository import billed_so_far, get_invoice
from saltgate.billing.invoices.repricing import reprice_last_month
from saltgate.billing.invoices.schemas import CreditNote
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.invoices.tables import credit_notes
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.operations.reconcile import reconcile
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.payments.items import items_of
from tests.support.books import amounts
from tests.support.sweeps import databases_in_turn

FEBRUARY = datetime(2027, 2, 1, tzinfo=UTC)
MARCH, APRIL, MAY = (f"2027-0{month}-01T00:15:00Z" for month in (3, 4, 5))
BANDS = [{"from_usage": "100", "percent": "10"}, {"from_usage": "500", "percent": "20"}]


class Customer:
    """A tenant since the start of February."""

    def __init__(self, books, caller, price):
        self.books, self.caller, self.price, self.id = books, caller, price, caller.tenant.id

    async def use(self, cost, at=None):
        tokens = int(Amount(cost).decimal * 10**6)
        await self.books.post(self.books.record(self.caller, self.price, at, uncached=tokens))

    async def invoice(self, **body):
        return await self.books.invoice(self.caller, **body)

    async def close(self, at):
        """Close the months before `at`, and return the lines of the last."""
        return amounts((await self.books.close(at))[-1])

    async def commit(self, amount, months, **more):
        return await self.books.send(create_commitment, self.id, amount=amount, months=months, **more)

    async def charge(self, description, unit_amount, **more):
        return await self.books.send(
            create_fixed_charge, self.id, description=description, unit_amount=unit_amount, **more
        )

    async def next_lines(self):
        return amounts(await self.books.do(preview_invoice, self.id))


@pytest.fixture
def customer(books):
    async def customer(plan=None, **fields):
        books.now = FEBRUARY
        await books.send(update_settings, seller={"name": "Example AB"})
        plan_id = plan and (await books.send(create_plan, name="Team", **plan)).id
        caller = await books.caller(plan_id=plan_id, **fields)
        return Customer(books, caller, await books.price(tenant_id=caller.tenant.id))

    return customer


async def warnings_of(books, job, *arguments, **body):
    do, seen = books.do, []

    async def watched(tx, job, *arguments):
        await job(tx, *arguments)
        seen.extend(tx.warnings)

    books.do = lambda *arguments: do(watched, *arguments)
    await books.send(job, *arguments, **body)
    del books.do
    return [one.kind for one in seen]


@pytest.mark.parametrize(
    ("mode", "usage", "discount", "text"),
    [
        ("graduated", 800, "-101", "1% of 100.00 + 10% of 400.00 + 20% of 300.00"),
        ("graduated", 100, "-1", "1% of 100.00"),
        ("volume", 800, "-160", "20% of 800.00"),
        ("volume", 100, "-10", "10% of 100.00"),
    ],
    ids=range(4),
)
async def test_the_invoice_shows_how_a_discount_came_about(books, customer, mode, usage, discount, text):
    terms = {"included_credit": "50", "discount_percent": "1", "discount_bands": BANDS, "discount_mode": mode}
    acme = await customer(terms)
    await acme.use(usage + 50)
    progress = (await books.do(contract_balance, acme.id)).discount
    assert (progress.usage, progress.discount) == (Amount(usage), -Amount(discount))
    [invoice] = await books.close(MARCH)
    assert amounts(invoice)[1:] == [("included_credit", "-50"), ("discount", discount)]
    assert invoice.lines[-1].description == f"Team, {mode} discount on the month's usage: {text}"


async def test_rounding_on_several_invoices_does_not_decide_a_volume_band(books, customer):
    acme = await customer({"discount_bands": BANDS, "discount_mode": "volume"})
    for cost in ("33.334", "33.334", "33.332"):  # lines of 99.99 in all
        await acme.use(cost)
        books.advance(days=1)
        invoice = await acme.invoice()
    assert amounts(invoice) == [("usage", "33.33"), ("discount", "-10")]
    await acme.use(400)
    assert (await acme.invoice()).lines[-1].description.endswith("20% of 499.99, less 10.00 given earlier")


@databases_in_turn
@pytest.mark.parametrize("mode", ["graduated", "volume"])
async def test_a_contract_costs_the_same_however_it_is_cut(books, customer, mode):
    """Two tenants do the same. One gets monthly invoices, and the other drafts, discards and voids too."""
    terms = {"monthly_fee": "31", "included_credit": "20", "minimum_spend": "200", "discount_mode": mode}
    both = plain, cut = [await customer(terms | {"discount_bands": BANDS}) for _ in range(2)]
    chance = random.Random(f"{mode} {books.url[:6]}")
    other = await books.send(create_plan, name="Other", discount_bands=BANDS[:1], discount_mode=mode)
    for one in both:
        await one.commit("5000", 2)
        await one.charge("Set-up", "99.99", starts_at="2027-02-20T00:00:00Z")
        await one.charge("Machine", "333.33", kind="recurring", ends_at="2027-03-11T07:30:00Z")
    for step in range(14):
        await books.close(str(books.now + timedelta(days=5, seconds=777)))
        cost, at = chance.randrange(1, 150), max(books.now - timedelta(days=chance.choice([0, 30])), FEBRUARY)
        for one in both:
            await one.use(cost, at)
            if step == 8:
                await books.send(update_tenant, one.id, plan_id=other.id)
        if step == 2:
            await books.send(update_settings, timezone="Asia/Kathmandu")
        await cut.invoice()
        if step % 2:
            old = chance.choice(await books.do(billed_so_far, cut.id))
            await books.do(discard_draft if old.status == "draft" else void_invoice, old.id)
        if step % 4 == 1:
            await books.do(discard_draft, (await books.draft(cut.caller)).id)
    await books.close(MAY)
    totals = []
    for one in both:
        invoices = [await books.do(get_invoice, its.id) for its in await books.do(billed_so_far, one.id)]
        lines = [line for invoice in invoices for line in invoice.lines]
        kinds = {line.kind for line in lines}
        sums = {kind: Amount.sum(line.amount for line in lines if line.kind == kind) for kind in kinds}
        totals.append({kind: amount for kind, amount in sums.items() if amount})
    assert totals[0] == totals[1]
    assert totals[0].keys() >= {"discount", "commitment", "one_off", "recurring"}
    assert (await books.do(contract_balance, plain.id)).commitments[0].billed == totals[0]["commitment"]


async def test_bands_are_prorated_and_checked(books, customer):
    acme = await customer({"discount_bands": BANDS})
    await acme.use(100)
    books.advance(days=7)
    await books.send(update_tenant, acme.id, plan_id=None)
    assert await acme.close(MARCH) == [("usage", "100"), ("discount", "-7.5")]  # from 25
    for problem, terms in {
        "above the one before": {"discount_bands": BANDS[::-1]},
        "from 0 to 100": {"discount_bands": [{"from_usage": "1", "percent": "101"}]},
        "needs 'discount_bands'": {"discount_mode": "volume"},
    }.items():
        with pytest.raises(InvalidInputError, match=problem):
            await books.send(create_plan, name="Bad", **terms)
    found = await warnings_of(books, create_plan, name=" team", discount_percent="15", discount_bands=BANDS)
    assert found == ["discount_does_not_rise", "duplicate_name"]


async def test_a_mistyped_plan_is_corrected_from_its_start(books, customer):
    acme = await customer({"monthly_fee": "990", "discount_bands": BANDS})
    plan_id = acme.caller.tenant.plan_id
    await acme.use(200)
    assert await acme.close(MARCH) == [("usage", "200"), ("fee", "990"), ("discount", "-10")]
    with pytest.raises(InvalidInputError, match="changes nothing"):
        await books.send(correct_plan, plan_id, monthly_fee="990", reason="Typo")
    plan = await books.send(correct_plan, plan_id, monthly_fee="99", discount_mode="volume", reason="Typo")
    assert [(one.tenant_id, one.amount) for one in plan.adjustments] == [(acme.id, Amount(-901))]
    [invoice] = await books.close(APRIL)
    assert amounts(invoice) == [("fee", "-891"), ("discount", "-10"), ("fee", "99")]
    assert invoice.lines[0].description == "Team, fee of 99 a month, less 990.00 billed earlier"


async def test_a_commitment_is_trued_up_once_and_late_usage_gives_back(books, customer):
    acme = await customer(tax_percent=Amount(10))
    commitment = await acme.commit("1000", 2)
    await acme.use(300)
    assert await acme.close(MARCH) == [("usage", "300"), ("tax", "30")]
    await acme.use(200)
    now = await books.do(get_commitment, commitment.id)
    assert (now.status, now.used, now.remaining) == ("running", Amount(500), Amount(500))
    [closing] = await books.close(APRIL)
    assert amounts(closing) == [("usage", "200"), ("commitment", "500"), ("tax", "70")]
    assert (
        closing.lines[1].description == "Commitment of 1,000.00 for 2027-02 to 2027-03, true-up: 500.00 used"
    )
    assert await acme.next_lines() == []
    await books.do(void_invoice, closing.id)
    assert amounts(await acme.invoice()) == amounts(closing)
    await acme.use(600, FEBRUARY)
    await acme.use(7)
    assert await acme.close(MAY) == [("usage", "607"), ("commitment", "-500"), ("tax", "10.7")]


async def test_what_draws_a_commitment_down(books, customer):
    plan = {"monthly_fee": "5", "included_credit": "10", "discount_percent": "50", "minimum_spend": "25"}
    acme = await customer(plan, billing="prepaid")
    await books.send(credit_tenant, acme.id, amount="1000", reference="wire")
    await books.send(add_promotion, acme.id, amount="30", reference="hello", expires_at=MARCH)
    await acme.commit("200", 2)
    await acme.charge("Set-up", "40")
    await acme.use(100)
    [first] = await books.close(MARCH)
    await books.send(create_credit_note, first.id, amount="3", reason="Outage")
    # 100 - 10 included - 30 of discount in February, and the minimum's 20 in March.
    assert await acme.close(APRIL) == [("fee", "5"), ("minimum", "20"), ("commitment", "120")]
    assert await books.balance(acme.caller) == str(1000 + 30 + 3 - 200 - 2 * 5 - 40)


async def test_a_commitment_is_corrected_or_cancelled_after_its_true_up(books, customer):
    acme = await customer()
    await acme.use(100)
    await books.close(MARCH)
    found = await warnings_of(
        books, create_commitment, acme.id, amount="5000", months=1, first_month="2027-02"
    )
    assert found == ["term_is_over"]
    [commitment] = (await books.do(contract_balance, acme.id)).commitments
    assert amounts(await acme.invoice()) == [("commitment", "4900")]
    await books.send(update_commitment, commitment.id, amount="500", reason="Typo")
    assert amounts(await acme.invoice()) == [("commitment", "-4500")]
    await books.send(update_commitment, commitment.id, months=3, reason="Extended")
    assert await acme.close(APRIL) == [("commitment", "-400")]
    assert await acme.close(MAY) == [("commitment", "400")]
    with pytest.raises(ConflictError, match=r"500\.00 USD for 2027-02 to 2027-04"):
        await acme.commit("1", 12, first_month="2026-03")
    cancelled = await books.send(cancel_commitment, commitment.id, reason="Never signed")
    assert (cancelled.status, cancelled.billed, cancelled.unbilled) == (
        "cancelled",
        Amount(400),
        Amount(-400),
    )
    assert amounts(await acme.invoice()) == [("commitment", "-400")]
    with pytest.raises(ConflictError, match="cancelled already"):
        await books.send(update_commitment, commitment.id, amount="1", reason="Again")
    for month in ("2027-13", "1990-01", "soon"):
        with pytest.raises(InvalidInputError, match="from 2017-05 to 2037-05"):
            await acme.commit("1", 1, first_month=month)


async def test_of_two_commitments_at_once_one_is_entered(books, customer):
    acme = await customer()
    results = await asyncio.gather(acme.commit("1", 1), acme.commit("2", 1), return_exceptions=True)
    assert sum(isinstance(one, ConflictError) for one in results) == 1


async def test_fixed_charges_are_billed_once_and_prorated(books, customer):
    acme = await customer()
    books.advance(days=7)
    await acme.charge("Set-up", "250", quantity=2, reference="order-1")
    await acme.charge("Set-up", "250", quantity=2, reference="order-1")
    with pytest.raises(ConflictError, match=r"already used for Set-up, 500\.00 USD"):
        await acme.charge("Set-up", "25", reference="order-1")
    await acme.charge("Training", "9", starts_at="2027-03-01T00:00:00Z")
    machine = await acme.charge("Machine", "620", quantity=2, kind="recurring")
    await books.do(discard_draft, (await books.draft(acme.caller)).id)
    await books.do(void_invoice, (await acme.invoice()).id)
    [february] = await books.close(MARCH)
    assert amounts(february) == [("one_off", "500"), ("recurring", "930")]
    content = invoice_content(february)
    assert [column.heading for column in content.columns[2:4]] == ["Quantity", "Rate"]
    assert content.rows == [
        ["Set-up", "8 Feb 2027", "2", "250.00", "500.00"],
        ["Machine, prorated from 2 at 620.00 a month", "8 \N{EN DASH} 28 Feb 2027", "", "", "930.00"],
    ]
    assert items_of(february)[0] == ("Set-up: 2 at 250", 50_000)
    assert await acme.close(APRIL) == [("one_off", "9"), ("recurring", "1240")]
    ended = await books.send(end_fixed_charge, machine.id, ends_at="2027-03-22T00:00:00Z")
    assert (ended.billed, ended.unbilled) == (Amount(2170), Amount(-400))
    assert await acme.close(MAY) == [("recurring", "-400")]
    rows = [
        row for row in await books.export("invoices", "focus") if row["SkuId"] in ("one_off", "recurring")
    ]
    columns = "ChargeCategory", "ChargeFrequency", "PricingQuantity", "ListUnitPrice", "BilledCost"
    assert [[row[name] for name in columns] for row in (rows[0], rows[-1])] == [
        ["Purchase", "One-Time", "2.0", "250.0", "500.0"],
        ["Purchase", "Recurring", "-1.0", "400.0", "-400.0"],
    ]


@pytest.mark.parametrize("credit_note", [False, True])
async def test_a_withdrawn_charge_is_given_back_once(books, customer, credit_note):
    acme = await customer(tax_percent=Amount(25))
    machine = await acme.charge("Machine", "100", kind="recurring")
    await acme.use(8)
    await books.close(APRIL)
    withdrawn = await books.send(
        withdraw_fixed_charge, machine.id, reason="Wrong tenant", credit_note=credit_note
    )
    assert withdrawn.unbilled == Amount(0 if credit_note else -200)
    given_back = [] if credit_note else [[("recurring", "-100"), ("recurring", "-100"), ("tax", "-50")]]
    assert [amounts(one) for one in await books.close(MAY)] == given_back
    assert await books.balance(acme.caller) == "-10"


async def test_a_withdrawn_charge_stays_withdrawn_if_its_credit_note_is_reversed(books, customer):
    acme = await customer()
    charge = await acme.charge("Set-up", "100")
    await books.close(MARCH)
    await books.send(withdraw_fixed_charge, charge.id, reason="Wrong tenant", credit_note=True)
    [note] = await books.all(credit_notes, CreditNote)
    assert await warnings_of(books, reverse_credit_note, note.id, reason="No note") == ["given_back_later"]
    assert await acme.close(APRIL) == [("one_off", "-100")]
    assert await books.balance(acme.caller) == "0"


async def test_likely_mistakes_with_charges_are_warned_of(books, customer):
    acme = await customer()
    charge = await acme.charge("Set-up", "100")
    again = {"description": "set-up", "unit_amount": "100"}
    assert await warnings_of(books, create_fixed_charge, acme.id, **again) == ["similar_charge"]
    old = again | {"starts_at": "2026-02-01T00:00:00Z"}
    assert await warnings_of(books, create_fixed_charge, acme.id, **old) == ["starts_in_the_past"]
    with pytest.raises(ConflictError, match="nothing to credit"):
        await books.send(withdraw_fixed_charge, charge.id, reason="Twice", credit_note=True)
    books.advance(days=1)
    draft = await books.draft(acme.caller)
    assert await warnings_of(books, withdraw_fixed_charge, charge.id, reason="Twice") == ["on_a_draft"]
    await books.do(finalize_invoice, draft.id)
    await books.send(create_credit_note, draft.id, amount="100", reason="Twice")
    last = (await books.do(contract_balance, acme.id)).fixed_charges[0]
    assert await warnings_of(books, withdraw_fixed_charge, last.id, reason="Twice") == ["credited_before"]


async def test_the_price_preview_has_the_contract(books, customer):
    acme = await customer({"discount_bands": BANDS, "discount_mode": "volume"})
    await acme.commit("300", 2)
    await acme.charge("Set-up", "1000")
    await acme.charge("Machine", "7", kind="recurring")
    await acme.use(50)
    await books.close(MARCH)
    await acme.use(90)
    [invoice] = await books.close(APRIL)
    for rate, after in (("2", "257"), ("6", "439")):  # the true-up takes up the first rise
        dearer = await books.price({"input": rate}, tenant_id=acme.id)
        [bill] = (await books.do(reprice_last_month, [dearer])).bills
        assert (bill.before, bill.after) == (invoice.total, Amount(after))


async def test_reconcile_finds_a_line_whose_charge_is_gone(books, customer):
    acme = await customer()
    charge = await acme.charge("Set-up", "100")
    [invoice] = await books.close(MARCH)
    theirs = fixed_charges.c.id == charge.id
    await books.do(lambda tx: tx.update(fixed_charges, theirs, id="other"))
    differences = (await reconcile(books.database)).differences
    assert differences == [f"{invoice.number}: it bills {charge.id}, which is missing"]
    await books.do(lambda tx: tx.update(fixed_charges, id=charge.id))
