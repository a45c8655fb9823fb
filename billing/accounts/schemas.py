from datetime import datetime

from msgspec import Struct

from billing.amounts import Amount
from billing.fields import Label


class NewTenant(Struct, frozen=True, forbid_unknown_fields=True):
    name: Label
    currency: str = "USD"
    billing: str = "postpaid"


class Tenant(Struct, frozen=True):
    """`balance` is credits less usage, so it is negative while a postpaid tenant owes money."""

    id: str
    name: str
    currency: str
    billing: str
    balance: Amount
    created_at: datetime


class NewKey(Struct, frozen=True, forbid_unknown_fields=True):
    name: Label = "default"


class ApiKey(Struct, frozen=True):
    """`hint` is the end of the secret, to tell keys apart."""

    id: str
    tenant_id: str
    name: str
    hint: str
    created_at: datetime
    revoked_at: datetime | None


class IssuedKey(ApiKey, frozen=True):
    """A new key with its secret, which is not stored and cannot be shown again."""

    secret: str


class Caller(Struct, frozen=True):
    """Whom a tenant's key speaks for."""

    tenant_id: str
    key_id: str
    currency: str
