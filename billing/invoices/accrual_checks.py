"""The part of `reconcile` that concerns accruals, on which it rests that nothing is billed twice."""

from collections.abc import AsyncIterator, Iterable

from saltgate.billing.accounts.contracts import contract_of
from saltgate.billing.accounts.plans import subscriptions_of
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.accruals import totals_of
from saltgate.billing.invoices.repository import billed_so_far
from saltgate.billing.invoices.schemas import Invoice

_NOT_ACCRUED = {"usage", "promotion", "tax"}


async def accrual_differences(tx: Transaction, tenant_id: str, live: Iterable[Invoice]) -> AsyncIterator[str]:
    """Whether each invoice's accruals have a source, and say what its lines say."""
    accruals = {one.id: one.accruals for one in await billed_so_far(tx, tenant_id)}
    sources = {tenant_id, *(one.id for one in (await contract_of(tx, tenant_id)).terms)}
    sources |= {one.id for one, _ in await subscriptions_of(tx, tenant_id)}
    for invoice in live:
        name, own = invoice.number or invoice.id, accruals[invoice.id]
        for source_id in sorted({one.source_id for one in own} - sources):
            yield f"{name}: it bills {source_id}, which is missing"
        accrued = totals_of(own)
        for kind in sorted({*accrued, *(line.kind for line in invoice.lines)} - _NOT_ACCRUED):
            billed = Amount.sum(line.amount for line in invoice.lines if line.kind == kind)
            if billed != accrued[kind]:
                yield f"{name}: its {kind} lines come to {billed}, but it accrued {accrued[kind]}"
