"""What a waiting draft takes off its usage is in the ledger meanwhile, so that the tenant can spend it."""

from saltgate.billing.accounts.repository import add_tax_covered
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.schemas import NewEntry
from saltgate.billing.ledger.service import entries_of_kinds, post


async def update_drafted_credit(tx: Transaction, tenant_id: str) -> None:
    """Enter the change, after a draft has begun or ceased to wait.

    The caller holds `lock_invoicing`, and takes no number afterwards, since this may take a revision.
    """
    drafts = await tx.all(invoices, Invoice, *matching(invoices, tenant_id=tenant_id, status="draft"))
    entered = Amount.sum(one.change for one in await entries_of_kinds(tx, tenant_id, ["drafted_credit"]))
    if change := Amount.sum(one.drafted_credit for one in drafts) - entered:
        await post(tx, tenant_id, NewEntry("drafted_credit", change))
        await add_tax_covered(tx, tenant_id, change)
