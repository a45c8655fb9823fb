from billing.accounts.repository import of_tenant
from billing.accounts.tables import tenants
from billing.amounts import Amount
from billing.ledger.schemas import EntryKind, LedgerEntry
from billing.ledger.tables import ledger_entries
from billing.store.transaction import Page, PageRequest, Transaction, matching


async def add_entry(tx: Transaction, entry: LedgerEntry, new_balance: Amount) -> None:
    await tx.add(ledger_entries, entry)
    await tx.connection.execute(
        tenants.update().where(tenants.c.id == entry.tenant_id).values(balance=new_balance)
    )


async def find_entry(tx: Transaction, tenant_id: str, kind: EntryKind, reference: str) -> LedgerEntry | None:
    conditions = matching(ledger_entries, tenant_id=tenant_id, kind=kind, reference=reference)
    return next(iter(await tx.all(ledger_entries, LedgerEntry, *conditions)), None)


async def list_entries(tx: Transaction, tenant_id: str, page: PageRequest) -> Page[LedgerEntry]:
    return await tx.page(ledger_entries, LedgerEntry, page, *await of_tenant(tx, ledger_entries, tenant_id))
