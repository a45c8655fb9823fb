from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec import Struct

from saltgate.billing.core.fields import Label

Role = Literal["owner", "billing", "read_only"]
SignInMethod = Literal["password", "link", "provider"]
SecondStep = Literal["app", "recovery_code"]

ROLE_NAMES: dict[Role, str] = {"owner": "Owner", "billing": "Billing", "read_only": "Read-only"}


class NewUser(Struct, frozen=True, forbid_unknown_fields=True):
    """A user to invite. With a `tenant_id`, the role counts for that tenant's portal only."""

    email: Label
    role: Role
    tenant_id: str | None = None


class User(Struct, frozen=True):
    """A console user. `joined_at` is null until it first signs in, as is the first owner's `email`."""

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

    `account` says whose it is, in words. If it `is_mailed`, the mail has a token of its own, and only the
    operator gets this one: a tenant's owner could otherwise join under any address.
    """

    user: User
    token: str | None
    account: str
    is_mailed: bool = False


@dataclass(frozen=True)
class UserChange:
    """A user who was removed or given another role. `ended_links` names those whose links it had made."""

    user: User
    ended_links: str = ""


class Session(Struct, frozen=True):
    """A signed-in browser. `last_used_at` lags by a few minutes, so that few pages write."""

    id: str
    user_id: str
    address: str
    browser: str
    created_at: datetime
    expires_at: datetime
    method: SignInMethod
    second_step: SecondStep | None
    last_used_at: datetime | None


class PendingSignIn(Struct, frozen=True):
    """A sign-in that waits for its one-time code. It opens nothing."""

    id: str
    user_id: str
    method: SignInMethod
    expires_at: datetime


class Authenticator(Struct, frozen=True):
    """A user's app for one-time codes. `last_step` is the 30-second step of the last code that was taken."""

    id: str
    user_id: str
    encrypted_secret: str
    last_step: int
    created_at: datetime


class SignInRules(Struct, frozen=True):
    """What the owners require of a tenant's users, or of the operator's."""

    requires_codes: bool = False
    requires_provider: bool = False


class Provider(Struct, frozen=True):
    """An OpenID provider. `tested_at` is when an owner first signed in through it as it is now set up."""

    id: str
    tenant_id: str | None
    issuer: str
    client_id: str
    scopes: list[str]
    role_claim: str
    roles: dict[str, Role]
    default_role: Role | None
    tested_at: datetime | None


class Domain(Struct, frozen=True):
    """A domain of a provider's users. It counts once confirmed, by the operator or by its TXT record."""

    id: str
    provider_id: str
    name: str
    txt_name: str
    txt_value: str
    confirmed_at: datetime | None


class Identity(Struct, frozen=True):
    """Whom an account belongs to at its provider. It is deleted when the provider's issuer changes."""

    id: str
    user_id: str
    provider_id: str
    subject: str


@dataclass(frozen=True)
class SignInClient:
    """Where a sign-in comes from. Limits count by `network`. `browser_token` is from its last `SignIn`."""

    address: str
    network: str
    browser: str
    browser_token: str = ""


@dataclass(frozen=True)
class SignIn:
    """What a browser keeps after signing in. `secret` is the session's, or the pending sign-in's."""

    secret: str
    browser_token: str
