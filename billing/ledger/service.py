from billing.accounts.repository import get_tenant, lock_tenants
from billing.amounts import Amount
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_label
from billing.ids import new_id
from billing.ledger import repository
from billing.ledger.schemas import Account, EntryKind, LedgerEntry, NewCredit
from billing.store.transaction import Transaction

_DEBIT_AND_CREDIT: dict[EntryKind, tuple[Account, Account]] = {
    "usage": ("tenant", "revenue"),
    "credit": ("funding", "tenant"),
}


async def add_credit(tx: Transaction, tenant_id: str, new: NewCredit) -> LedgerEntry:
    reference = checked_label(new.reference, "reference")
    if not new.amount:
        raise InvalidInputError("'amount' must be more than 0.", param="amount")
    await lock_tenants(tx, [tenant_id])
    earlier = await repository.find_entry(tx, tenant_id, "credit", reference)
    if earlier and earlier.amount != new.amount:
        raise ConflictError(
            f"This reference was already used for a credit of {earlier.amount}.", param="reference"
        )
    return earlier or await post(tx, tenant_id, "credit", new.amount, reference)


async def post(
    tx: Transaction, tenant_id: str, kind: EntryKind, amount: Amount, reference: str | None = None
) -> LedgerEntry:
    """Add an entry and move the balance with it. The caller has locked the tenant."""
    tenant = await get_tenant(tx, tenant_id)
    debit, credit = _DEBIT_AND_CREDIT[kind]
    entry = LedgerEntry(
        id=new_id("led", tx.now),
        tenant_id=tenant_id,
        kind=kind,
        debit=debit,
        credit=credit,
        amount=amount,
        currency=tenant.currency,
        reference=reference,
        created_at=tx.now,
    )
    await repository.add_entry(
        tx, entry, tenant.balance + amount if credit == "tenant" else tenant.balance - amount
    )
    return entry
