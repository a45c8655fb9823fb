from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec import Struct

from saltgate.billing.core.fields import Label

Role = Literal["owner", "billing", "read_only"]

ROLE_NAMES: dict[Role, str] = {"owner": "Owner", "billing": "Billing", "read_only": "Read-only"}


class NewUser(Struct, frozen=True, forbid_unknown_fields=True):
    """A user to invite. With a `tenant_id`, the role counts for that tenant's portal only."""

    email: Label
    role: Role
    tenant_id: str | None = None


class User(Struct, frozen=True):
    """A console user. `joined_at` is null until it sets a password, as is the first owner's `email`."""

    id: str
    email: str | None
    role: Role
    tenant_id: str | None
    created_at: datetime
    joined_at: datetime | None
    link_expires_at: datetime | None

    @property
    def actor(self) -> str:
        """The user's name in the audit log. It includes the tenant, which can invite any address."""
        return f"user:{self.email}/{self.tenant_id}" if self.tenant_id else f"user:{self.email}"


@dataclass(frozen=True)
class UserAccount:
    """A user who can sign in. An email address has one at most with the operator, and with each tenant."""

    user: User
    password_hash: str


@dataclass(frozen=True)
class PasswordLink:
    """A link with which to set the user's password, once. Its `token` is not stored.

    `account` says whose it is, in words.
    """

    user: User
    token: str
    account: str


@dataclass(frozen=True)
class UserChange:
    """A user who was removed or given another role. `ended_links` names those whose links it had made."""

    user: User
    ended_links: str = ""


class Session(Struct, frozen=True):
    id: str
    user_id: str
    address: str
    browser: str
    created_at: datetime
    expires_at: datetime


@dataclass(frozen=True)
class SignInClient:
    """Where a sign-in comes from. Limits count by `network`. `browser_token` is from its last `SignIn`."""

    address: str
    network: str
    browser: str
    browser_token: str = ""


@dataclass(frozen=True)
class SignIn:
    """What a browser keeps after signing in. `secret` is the session's, and is not stored."""

    secret: str
    browser_token: str
