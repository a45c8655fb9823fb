from datetime import datetime

from saltgate.billing.accounts.schemas import Caller
from saltgate.gateway.errors import ApiError, unauthorized


def check_standing(caller: Caller, now: datetime, *, is_paying: bool = False) -> None:
    """Raises `ApiError` if the key has ended or its tenant is suspended."""
    if caller.key.revoked_at:
        raise unauthorized("This API key was revoked.")
    if (expires_at := caller.key.expires_at) and expires_at <= now:
        raise unauthorized(f"This API key expired at {expires_at:%Y-%m-%dT%H:%M:%SZ}.")
    if caller.tenant.suspension_cause == "overdue":
        if not is_paying:
            message = "This account is suspended until it pays; see /v1/account/invoices?status=overdue."
            raise ApiError(403, "tenant_suspended", message)
    elif caller.tenant.suspended_at:
        raise ApiError(403, "tenant_suspended", "This account is suspended; ask the operator.")
