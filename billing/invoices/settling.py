"""Payments, credits and write-offs that an operator enters, which lower what remains of invoices."""

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant_locked
from saltgate.billing.core.currencies import checked_payable, money_text
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_positive, optional_label
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.funds import Source
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.promotions import owed_by
from saltgate.billing.invoices.schemas import ISSUED, Invoice, NewPayment
from saltgate.billing.invoices.settlements import apply_funds, pay_open_invoices, settle
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment, entry_of
from saltgate.billing.ledger.references import REPEATED, repeated_payment
from saltgate.billing.ledger.schemas import LedgerEntry, NewCredit, NewWriteOff


async def pay_invoice(tx: Transaction, invoice_id: str, new: NewPayment) -> Invoice:
    """Enter a payment that came another way than through Stripe."""
    invoice = await issued_invoice_locked(tx, invoice_id)
    reference = optional_label(new.reference, "reference")
    tenant = await get_tenant_locked(tx, invoice.tenant_id)
    if reference and await repeated_payment(tx, tenant.id, "payment", reference, new.amount, invoice.id):
        return invoice
    if invoice.status == "paid":
        if new != NewPayment():
            raise ConflictError(f"{invoice.number} is paid already; credit the tenant instead.")
        tx.warn(REPEATED, f"Nothing remains of {invoice.number}, so nothing was entered.")
        return invoice
    remaining = invoice.amount_remaining
    amount = checked_payable(remaining if new.amount is None else new.amount, invoice.currency, "amount")
    if amount > remaining:
        paid, owed, excess = (
            money_text(one, invoice.currency) for one in (amount, remaining, amount - remaining)
        )
        tx.warn(
            "overpayment",
            f"{paid} is more than the {owed} that remains of {invoice.number}. "
            f"The other {excess} pays other invoices, or stays on the balance.",
        )
    entry = PaymentEntry("payment", amount, reference, invoice_id=invoice.id, invoice_number=invoice.number)
    payment = await enter_payment(tx, tenant.id, entry)
    await audit(tx, "invoice.pay", tenant.id, invoice.id, NewPayment(amount, reference))
    return await settle(tx, invoice, Source.of_payment(payment))


async def credit_tenant(tx: Transaction, tenant_id: str, new: NewCredit) -> LedgerEntry:
    reference, amount = checked_label(new.reference, "reference"), checked_positive(new.amount, "amount")
    await lock_invoicing(tx, tenant_id)
    await get_tenant_locked(tx, tenant_id)
    if earlier := await repeated_payment(tx, tenant_id, "credit", reference, amount):
        return await entry_of(tx, earlier)
    credit = await enter_payment(tx, tenant_id, PaymentEntry("credit", amount, reference))
    await audit(tx, "credit.add", tenant_id, credit.id, new)
    await apply_funds(tx, tenant_id)
    return await entry_of(tx, credit)


async def write_off(tx: Transaction, tenant_id: str, new: NewWriteOff) -> LedgerEntry:
    """Give up a debt, at the operator's expense. It lowers the open invoices, but ends no suspension."""
    reference = checked_label(new.reference, "reference")
    await lock_invoicing(tx, tenant_id)
    tenant = await get_tenant_locked(tx, tenant_id)
    if earlier := await repeated_payment(tx, tenant_id, "write_off", reference, new.amount):
        return await entry_of(tx, earlier)
    if not (owed := await owed_by(tx, tenant)):
        raise ConflictError("This tenant owes nothing, so there is nothing to write off.")
    amount = owed if new.amount is None else checked_positive(new.amount, "amount")
    if amount > owed:
        most = money_text(owed, tenant.currency)
        raise InvalidInputError(f"At most {most} of this tenant's debt can be written off.", param="amount")
    written_off = await enter_payment(tx, tenant_id, PaymentEntry("write_off", amount, reference))
    await pay_open_invoices(tx, tenant_id)
    await audit(tx, "debt.write_off", tenant_id, written_off.id, NewWriteOff(reference, amount))
    return await entry_of(tx, written_off)


async def issued_invoice_locked(tx: Transaction, invoice_id: str) -> Invoice:
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status not in ISSUED:
        raise ConflictError(
            f"{invoice.number} is void." if invoice.number else "This is a draft; finalize it first."
        )
    return invoice
