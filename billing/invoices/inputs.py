"""Reading all that `charges_for` needs to know."""

from collections.abc import Sequence

from saltgate.billing.accounts.contracts import contract_of
from saltgate.billing.accounts.plans import subscriptions_of
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar, get_settings
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.charges import ChargeInputs
from saltgate.billing.invoices.schemas import InvoiceSummary
from saltgate.billing.ledger.promotions import undrawn_promotions
from saltgate.billing.metering.uninvoiced import Uninvoiced


async def read_inputs(tx: Transaction, usage: Uninvoiced, billed: Sequence[InvoiceSummary]) -> ChargeInputs:
    tenant = await get_tenant(tx, usage.tenant_id)
    return ChargeInputs(
        tenant=tenant,
        settings=await get_settings(tx),
        calendar=await get_calendar(tx),
        until=usage.until or tx.now,
        usage=await usage.read(tx),
        undrawn=await undrawn_promotions(tx, tenant.id),
        subscriptions=await subscriptions_of(tx, tenant.id),
        billed=billed,
        contract=await contract_of(tx, tenant.id),
    )
