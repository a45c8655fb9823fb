from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.settlements import apply_funds
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment, payments_of


async def credit_top_up(tx: Transaction, tenant_id: str, amount: Amount, stripe_id: str) -> bool:
    """Enter a top-up that was paid at Stripe, and return true, unless it is entered already."""
    await lock_invoicing(tx, tenant_id)
    if await payments_of(tx, tenant_id, method="stripe", reference=stripe_id):
        return False
    await enter_payment(tx, tenant_id, PaymentEntry("payment", amount, stripe_id, "stripe"))
    await apply_funds(tx, tenant_id)
    return True
