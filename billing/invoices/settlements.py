"""Applying a tenant's money to its invoices, and taking it back. Callers hold `lock_invoicing`."""

from collections.abc import Sequence
from datetime import timedelta

from msgspec.structs import replace

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.funds import Funds, Source, net_settlements, outcome_of
from saltgate.billing.invoices.overdue import resume_if_settled, suspend_again
from saltgate.billing.invoices.schemas import Invoice, InvoiceSummary, Settlement
from saltgate.billing.outbox.messages import enqueue


async def with_first_settlements(tx: Transaction, invoice: Invoice) -> Invoice:
    """An invoice that is being issued, with the money that makes up its `paid_from_balance`."""
    if invoice.paid_from_balance < Amount():
        settlements = [Settlement("carried", None, None, invoice.paid_from_balance, None)]
    else:
        funds = await Funds.read(tx, invoice.tenant_id, await repository.billed_so_far(tx, invoice.tenant_id))
        settlements, _ = funds.draw(invoice.paid_from_balance, None)
    settled_as = None if invoice.amount_due else outcome_of(settlements)
    return replace(invoice, settlements=settlements, settled_as=settled_as)


async def settle(
    tx: Transaction, invoice: Invoice, source: Source, replaced: Sequence[Settlement] = ()
) -> Invoice:
    """Apply a source, which is in the ledger, to the invoice that it is for. Any excess pays others.

    `replaced` are negative settlements, which make room for it.
    """
    room = invoice.amount_remaining - Amount.sum(one.amount for one in replaced)
    after = await _add(tx, invoice, [*replaced, source.settlement(min(source.amount, room), tx.now)])
    if await pay_open_invoices(tx, invoice.tenant_id) or after.status != invoice.status:
        await resume_if_settled(tx, invoice.tenant_id)
    return after


async def apply_funds(tx: Transaction, tenant_id: str) -> None:
    """Pay open invoices from unspent money, and end a suspension for which they were the cause."""
    if await pay_open_invoices(tx, tenant_id):
        await resume_if_settled(tx, tenant_id)


async def pay_open_invoices(tx: Transaction, tenant_id: str) -> bool:
    """Pay open invoices from the tenant's funds, oldest first, and return whether any was open."""
    billed = await repository.billed_so_far(tx, tenant_id)
    if not (unpaid := [one for one in reversed(billed) if one.status == "finalized"]):
        return False
    funds = await Funds.read(tx, tenant_id, billed)
    left = funds.payable((await get_tenant(tx, tenant_id)).currency)
    for one in unpaid:
        if (amount := min(left, one.amount_remaining)) <= Amount():
            break
        settlements, funds = funds.draw(amount, tx.now)
        await _add(tx, await repository.get_invoice(tx, one.id), settlements)
        left -= amount
    return True


async def paid_by(tx: Transaction, tenant_id: str, source_id: str) -> list[tuple[InvoiceSummary, Amount]]:
    """The invoices that a source has paid, oldest first, each with its part."""
    return [
        (invoice, one.amount)
        for invoice in reversed(await repository.billed_so_far(tx, tenant_id))
        for one in net_settlements(invoice.settlements)
        if one.source_id == source_id
    ]


async def take_back(tx: Transaction, tenant_id: str, source_id: str) -> None:
    """Reopen what a reversed source had paid. Other money of the tenant's then pays what it can."""
    before = [await repository.get_invoice(tx, one.id) for one, _ in await paid_by(tx, tenant_id, source_id)]
    for invoice in before:
        await _add(tx, invoice, [one.undone(tx.now) for one in _to_undo(invoice, source_id)])
    await pay_open_invoices(tx, tenant_id)
    for invoice in before:
        if invoice.paid_at:
            await suspend_again(tx, await repository.get_invoice(tx, invoice.id), invoice.paid_at)


def _to_undo(invoice: Invoice, source_id: str) -> list[Settlement]:
    """A source's part. If that has a fraction of a cent, so do others, and only together are they payable."""
    parts = net_settlements(invoice.settlements)
    fractional = [one for one in parts if one.amount != rounded(one.amount, invoice.currency)]
    its = [one for one in parts if one.source_id == source_id]
    return fractional if its[0] in fractional else its


async def _add(tx: Transaction, invoice: Invoice, added: Sequence[Settlement]) -> Invoice:
    """Append settlements to an invoice, and give it the state that follows from them."""
    if not (added := [one for one in added if one.amount]):
        return invoice
    settlements = [*invoice.settlements, *added]
    remaining = invoice.amount_remaining - Amount.sum(one.amount for one in added)
    state: dict[str, object]
    if remaining:
        state = {"status": "finalized", "paid_at": None, "settled_as": None}
        if not invoice.due_at:  # it was settled as it was issued
            state["due_at"] = tx.now + timedelta(days=(await get_settings(tx)).days_to_pay)
    else:
        state = {
            "status": "paid",
            "paid_at": invoice.paid_at or tx.now,
            "settled_as": outcome_of(settlements),
        }
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    return await repository.change_state(
        tx, invoice, settlements=settlements, amount_remaining=remaining, **state
    )
