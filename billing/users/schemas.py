from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec import Struct

from billing.fields import Label

Role = Literal["owner", "billing", "read_only"]


class NewUser(Struct, frozen=True, forbid_unknown_fields=True):
    """With a `tenant_id`, the role counts for that tenant's portal only."""

    email: Label
    role: Role
    tenant_id: str | None = None


class User(Struct, frozen=True):
    """`joined_at` is null until it has set a password. The first start's owner has no `email` till then."""

    id: str
    email: str | None
    role: Role
    tenant_id: str | None
    created_at: datetime
    joined_at: datetime | None
    link_expires_at: datetime | None

    @property
    def actor(self) -> str:
        """As the audit log names it."""
        return f"user:{self.email}"


@dataclass(frozen=True)
class Link:
    """Whoever has `token` can set the user's password, once. It is not stored."""

    user: User
    token: str


class Session(Struct, frozen=True):
    id: str
    user_id: str
    address: str
    browser: str
    created_at: datetime
    expires_at: datetime


@dataclass(frozen=True)
class Client:
    address: str
    browser: str
