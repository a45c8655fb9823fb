"""Posting entries to the ledger, with the balances that they move, and reading them back."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from sqlalchemy import UniqueConstraint, bindparam

from saltgate.billing.accounts import repository as accounts
from saltgate.billing.accounts.schemas import LockedTenant
from saltgate.billing.accounts.tables import tenant_table_of, tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching, values_of
from saltgate.billing.ledger.schemas import (
    OTHER_ACCOUNT,
    Account,
    EntryKind,
    LedgerEntry,
    NewEntry,
)

# Triggers, made by the first migration, refuse every UPDATE and DELETE.
ledger_entries = tenant_table_of(
    "ledger_entries",
    LedgerEntry,
    UniqueConstraint("tenant_id", "kind", "reference"),  # an entry by its reference; all of a kind
    noun="entry",
)


async def add_entries(
    tx: Transaction, entries: Iterable[LedgerEntry], locked: Iterable[LockedTenant]
) -> None:
    """Store entries, with the balances that they lead to."""
    await tx.connection.execute(ledger_entries.insert(), [values_of(entry) for entry in entries])
    await tx.connection.execute(
        tenants.update().where(tenants.c.id == bindparam("tenant_id")),
        [{"tenant_id": one.id, "balance": one.balance, "spent": one.spent} for one in locked],
    )


async def find_entry(tx: Transaction, tenant_id: str, kind: EntryKind, reference: str) -> LedgerEntry | None:
    conditions = matching(ledger_entries, tenant_id=tenant_id, kind=kind, reference=reference)
    return await tx.first(ledger_entries, LedgerEntry, *conditions)


async def list_entries(
    tx: Transaction, tenant_id: str, page: PageRequest, *, with_usage: bool = True
) -> Page[LedgerEntry]:
    # Named one by one, so that the index on kinds skips the millions that are for usage.
    kinds = [] if with_usage else [ledger_entries.c.kind.in_(OTHER_ACCOUNT.keys() - {"usage"})]
    theirs = await accounts.of_tenant(tx, ledger_entries, tenant_id)
    return await tx.page(ledger_entries, LedgerEntry, page, *kinds, *theirs)


async def entries_of_kinds(tx: Transaction, tenant_id: str, kinds: Iterable[EntryKind]) -> list[LedgerEntry]:
    theirs = ledger_entries.c.tenant_id == tenant_id
    return await tx.all(ledger_entries, LedgerEntry, theirs, ledger_entries.c.kind.in_(kinds))


async def unused_reference(tx: Transaction, tenant_id: str, kind: EntryKind, wanted: str) -> str:
    """`wanted`, with a number after it if an entry of that kind has it."""
    reference, number = wanted, 1
    while await find_entry(tx, tenant_id, kind, reference):
        number += 1
        reference = f"{wanted} ({number})"
    return reference


async def post(tx: Transaction, tenant_id: str, *wanted: NewEntry) -> list[LedgerEntry]:
    """Post entries other than usage, skipping those of zero, and return them."""
    tenant = (await accounts.lock_tenants(tx, [tenant_id]))[tenant_id]
    entries = [_enter(tx, tenant, new) for new in wanted if new.change]
    if entries:
        await add_entries(tx, entries, [tenant])
        await accounts.mark_tenant_changed(tx, tenant_id)  # its spending cap has moved
    return entries


async def charge(tx: Transaction, locked: Mapping[str, LockedTenant], costs: Mapping[str, Amount]) -> None:
    """Post each locked tenant's cost of usage, and update its balance."""
    if entries := [_enter(tx, locked[one], NewEntry("usage", -cost)) for one, cost in costs.items()]:
        await add_entries(tx, entries, [locked[tenant_id] for tenant_id in costs])


def _enter(tx: Transaction, tenant: LockedTenant, new: NewEntry) -> LedgerEntry:
    tenant.balance += new.change
    if new.kind == "usage":
        tenant.spent -= new.change
    return new_entry(tx.now, tenant.id, tenant.currency, new)


def new_entry(now: datetime, tenant_id: str, currency: str, new: NewEntry) -> LedgerEntry:
    other = OTHER_ACCOUNT[new.kind]
    sides: tuple[Account, Account] = ("tenant", other) if new.change < Amount() else (other, "tenant")
    amount = max(new.change, -new.change)
    return LedgerEntry(new_id("led", now), tenant_id, new.kind, *sides, amount, currency, new.reference, now)
