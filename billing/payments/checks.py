from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import checked_payable
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.payments.units import chargeable


def check_top_up(tenant: Tenant, amount: Amount | None) -> None:
    """Refuse a tenant that cannot top up, or an amount that Stripe cannot charge."""
    if tenant.billing != "prepaid":
        raise ConflictError("Top-ups are for prepaid tenants; this one pays by invoice.")
    if amount is not None:
        checked_payable(amount, tenant.currency, "amount")
        if (nearest := chargeable(amount, tenant.currency)) != amount:
            raise InvalidInputError(f"Stripe cannot charge {amount}; try {nearest}.", param="amount")
