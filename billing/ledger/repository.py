from collections.abc import Iterable

from sqlalchemy import bindparam

from billing.accounts.repository import of_tenant
from billing.accounts.schemas import Standing
from billing.accounts.tables import tenants
from billing.ledger.schemas import OTHER_ACCOUNT, EntryKind, LedgerEntry
from billing.ledger.tables import ledger_entries
from billing.store.transaction import Page, PageRequest, Transaction, matching, values_of


async def add_entries(tx: Transaction, entries: Iterable[LedgerEntry], standings: Iterable[Standing]) -> None:
    """`standings` are those that the entries lead to."""
    await tx.connection.execute(ledger_entries.insert(), [values_of(entry) for entry in entries])
    await tx.connection.execute(
        tenants.update().where(tenants.c.id == bindparam("tenant_id")),
        [{"tenant_id": one.id, "balance": one.balance, "spent": one.spent} for one in standings],
    )


async def find_entry(tx: Transaction, tenant_id: str, kind: EntryKind, reference: str) -> LedgerEntry | None:
    conditions = matching(ledger_entries, tenant_id=tenant_id, kind=kind, reference=reference)
    return next(iter(await tx.all(ledger_entries, LedgerEntry, *conditions)), None)


async def list_entries(
    tx: Transaction, tenant_id: str, page: PageRequest, *, with_usage: bool = True
) -> Page[LedgerEntry]:
    # Named one by one, so that the index on kinds skips the millions that are for usage.
    kinds = [] if with_usage else [ledger_entries.c.kind.in_(OTHER_ACCOUNT.keys() - {"usage"})]
    return await tx.page(
        ledger_entries, LedgerEntry, page, *kinds, *await of_tenant(tx, ledger_entries, tenant_id)
    )


async def entries_of_kinds(tx: Transaction, tenant_id: str, kinds: Iterable[EntryKind]) -> list[LedgerEntry]:
    theirs = ledger_entries.c.tenant_id == tenant_id
    return await tx.all(ledger_entries, LedgerEntry, theirs, ledger_entries.c.kind.in_(kinds))
