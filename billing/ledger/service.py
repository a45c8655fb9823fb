from collections.abc import Mapping
from datetime import datetime

import structlog

from billing.accounts.repository import get_tenant_locked, lock_tenants, mark_tenant_changed
from billing.accounts.schemas import Standing
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError
from billing.fields import checked_label, checked_positive
from billing.ids import new_id
from billing.ledger import repository
from billing.ledger.schemas import OTHER_ACCOUNT, Account, LedgerEntry, Move, NewCredit
from billing.store.transaction import Transaction

_log = structlog.get_logger()


async def add_credit(tx: Transaction, tenant_id: str, new: NewCredit) -> LedgerEntry:
    reference = checked_label(new.reference, "reference")
    checked_positive(new.amount, "amount")
    await get_tenant_locked(tx, tenant_id)
    if earlier := await repository.find_entry(tx, tenant_id, "credit", reference):
        if earlier.amount != new.amount:
            raise ConflictError(
                f"This reference was already used for a credit of {earlier.amount}.", param="reference"
            )
        return earlier
    [entry] = await post(tx, tenant_id, Move("credit", new.amount, reference))
    await audit(tx, "credit.add", tenant_id, entry.id, new)
    return entry


async def post(tx: Transaction, tenant_id: str, *moves: Move) -> list[LedgerEntry]:
    """For all but usage. A move of nothing makes no entry."""
    standing = (await lock_tenants(tx, [tenant_id]))[tenant_id]
    entries = [entry for move in moves if move.change for entry in _enter(tx, standing, move)]
    if entries:
        await repository.add_entries(tx, entries, [standing])
        await mark_tenant_changed(tx, tenant_id)  # its spending cap has moved
    return entries


async def post_once(tx: Transaction, tenant_id: str, move: Move) -> bool:
    """False if an entry of this kind has this reference already."""
    assert move.reference
    await lock_tenants(tx, [tenant_id])
    if await repository.find_entry(tx, tenant_id, move.kind, move.reference):
        return False
    return bool(await post(tx, tenant_id, move))


async def charge(tx: Transaction, standings: Mapping[str, Standing], costs: Mapping[str, Amount]) -> None:
    """Enter each tenant's cost, and move its standing with it."""
    entries = []
    for tenant_id, cost in costs.items():
        entries += _enter(tx, standings[tenant_id], Move("usage", -cost))
        if entries[-1].kind == "write_off":
            await mark_tenant_changed(tx, tenant_id)
            _log.warning("usage beyond prepaid credit written off", tenant=tenant_id, entry=entries[-1].id)
    if entries:
        await repository.add_entries(tx, entries, [standings[tenant_id] for tenant_id in costs])


def _enter(tx: Transaction, standing: Standing, move: Move) -> list[LedgerEntry]:
    entries = [new_entry(tx.now, standing.id, standing.currency, move)]
    standing.balance += move.change
    if move.kind == "usage":
        standing.spent -= move.change
    # Holds keep usage within prepaid credit, unless an upstream reports more than was held or an invoice
    # rounds up. The tenant could not have helped either, so the loss is the operator's.
    overdrawn = min(-move.change, -standing.balance)
    if standing.billing == "prepaid" and move.kind in ("usage", "rounding") and overdrawn > Amount():
        entries += _enter(tx, standing, Move("write_off", overdrawn))
    return entries


def new_entry(now: datetime, tenant_id: str, currency: str, move: Move) -> LedgerEntry:
    other = OTHER_ACCOUNT[move.kind]
    accounts: tuple[Account, Account] = ("tenant", other) if move.change < Amount() else (other, "tenant")
    amount = max(move.change, -move.change)
    return LedgerEntry(
        new_id("led", now), tenant_id, move.kind, *accounts, amount, currency, move.reference, now
    )
