"""What is left of a tenant's promotions once its uninvoiced usage has drawn on them, and their expiry."""

from msgspec.structs import asdict

from saltgate.billing.accounts.repository import get_tenant, lock_tenants
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import percent_of
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.ledger.promotions import Promotion, draws_for, expire, undrawn_promotions
from saltgate.billing.metering.metered import costs_by_quarter
from saltgate.billing.metering.uninvoiced import Uninvoiced


class PromotionBalance(Promotion, frozen=True):
    remaining: Amount


async def list_promotions(tx: Transaction, tenant_id: str) -> list[PromotionBalance]:
    await get_tenant(tx, tenant_id)
    remaining = await _remaining(tx, tenant_id)
    return [PromotionBalance(**asdict(one), remaining=left) for one, left in remaining.items()]


async def owed_by(tx: Transaction, tenant: Tenant) -> Amount:
    """The tenant's debt, with the tax still to come. Promotional credit is in the balance, but pays none."""
    promotional = Amount.sum((await _remaining(tx, tenant.id)).values())
    untaxed = max(tenant.spent + promotional - tenant.tax_covered, Amount())
    tax = percent_of(untaxed, tenant.tax_percent or Amount(), tenant.currency)
    return max(promotional + tax - tenant.balance, Amount())


async def expire_promotions(tx: Transaction, tenant_id: str) -> None:
    """Take back what is left of the tenant's promotions whose time is up, or that were reversed."""
    await lock_invoicing(tx, tenant_id)
    await lock_tenants(tx, [tenant_id])
    for promotion, left in (await _remaining(tx, tenant_id)).items():
        if (promotion.reversed_at or promotion.expires_at <= tx.now) and (left or promotion.expired is None):
            await expire(tx, promotion, left)


async def _remaining(tx: Transaction, tenant_id: str) -> dict[Promotion, Amount]:
    undrawn = await undrawn_promotions(tx, tenant_id)
    if any(undrawn.values()):
        for draw in list(draws_for(costs_by_quarter(await Uninvoiced(tenant_id).read(tx)), undrawn)):
            undrawn[draw.promotion] -= draw.amount
    return undrawn
