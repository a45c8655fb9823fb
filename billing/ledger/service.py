from collections.abc import Mapping
from datetime import datetime

import structlog

from billing.accounts.repository import get_tenant, lock_tenants, mark_tenant_changed
from billing.accounts.schemas import Standing
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_label
from billing.ids import new_id
from billing.ledger import repository
from billing.ledger.schemas import Account, EntryKind, LedgerEntry, NewCredit
from billing.store.transaction import Transaction

_DEBIT_AND_CREDIT: dict[EntryKind, tuple[Account, Account]] = {
    "usage": ("tenant", "revenue"),
    "credit": ("funding", "tenant"),
    "write_off": ("write_offs", "tenant"),
}

_log = structlog.get_logger()


async def add_credit(tx: Transaction, tenant_id: str, new: NewCredit) -> LedgerEntry:
    reference = checked_label(new.reference, "reference")
    if not new.amount:
        raise InvalidInputError("'amount' must be more than 0.", param="amount")
    await get_tenant(tx, tenant_id)
    standing = (await lock_tenants(tx, [tenant_id]))[tenant_id]
    if earlier := await repository.find_entry(tx, tenant_id, "credit", reference):
        if earlier.amount != new.amount:
            raise ConflictError(
                f"This reference was already used for a credit of {earlier.amount}.", param="reference"
            )
        return earlier
    entry = _enter(tx, standing, "credit", new.amount, reference)
    await repository.add_entries(tx, [entry], [standing])
    await mark_tenant_changed(tx, tenant_id)  # its spending cap has moved
    await audit(tx, "credit.add", tenant_id, entry.id, new)
    return entry


async def charge(tx: Transaction, standings: Mapping[str, Standing], costs: Mapping[str, Amount]) -> None:
    """Enter each tenant's cost, and move its standing with it."""
    entries = []
    for tenant_id, cost in costs.items():
        standing = standings[tenant_id]
        entries.append(_enter(tx, standing, "usage", cost))
        if standing.billing == "prepaid" and standing.balance < Amount():
            # Holds prevent this, unless an upstream reports more than was held. The loss is the operator's.
            entries.append(_enter(tx, standing, "write_off", Amount() - standing.balance))
            await mark_tenant_changed(tx, tenant_id)
            _log.warning("usage beyond prepaid credit written off", tenant=tenant_id, entry=entries[-1].id)
    if entries:
        await repository.add_entries(tx, entries, [standings[tenant_id] for tenant_id in costs])


def _enter(
    tx: Transaction, standing: Standing, kind: EntryKind, amount: Amount, reference: str | None = None
) -> LedgerEntry:
    entry = new_entry(tx.now, standing.id, kind, amount, standing.currency, reference)
    standing.balance = standing.balance + amount if entry.credit == "tenant" else standing.balance - amount
    if kind == "usage":
        standing.spent += amount
    return entry


def new_entry(
    now: datetime,
    tenant_id: str,
    kind: EntryKind,
    amount: Amount,
    currency: str,
    reference: str | None = None,
) -> LedgerEntry:
    debit, credit = _DEBIT_AND_CREDIT[kind]
    return LedgerEntry(
        id=new_id("led", now),
        tenant_id=tenant_id,
        kind=kind,
        debit=debit,
        credit=credit,
        amount=amount,
        currency=currency,
        reference=reference,
        created_at=now,
    )
