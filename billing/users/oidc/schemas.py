from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from saltgate.billing.core.fields import Label, Paragraph
from saltgate.billing.users.schemas import Domain, Provider, Role

MOST_DOMAINS, MOST_ROLES, MOST_SCOPES = 20, 100, 20


class ProviderSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A provider, whole. `client_secret` may be left out while `issuer` and `client_id` stay.

    `roles` gives a role for values of the claim `role_claim`, and a user gets the highest that matches.
    Others get `default_role`, or are refused if that is null. `scopes` are asked for besides `openid email`.
    """

    issuer: Paragraph
    client_id: Label
    domains: Annotated[list[Label], Meta(min_length=1, max_length=MOST_DOMAINS)]
    client_secret: Paragraph | UnsetType = UNSET
    scopes: Annotated[list[Label], Meta(max_length=MOST_SCOPES)] = []
    role_claim: Label = "groups"
    roles: Annotated[dict[Label, Role], Meta(max_length=MOST_ROLES)] = {}
    default_role: Role | None = None


class SignInSettings(Struct, frozen=True):
    """How a tenant's users sign in, or the operator's. Register `redirect_uri` with the provider."""

    tenant_id: str | None
    requires_codes: bool
    requires_provider: bool
    are_passwords_off: bool
    provider: Provider | None
    domains: list[Domain]
    redirect_uri: str | None
