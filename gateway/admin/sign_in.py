"""How users sign in. The handlers are mounted for the operator's own users, and under each tenant."""

from litestar import Router, delete, get, patch, post, put
from litestar.di import Provide
from litestar.params import FromPath, JSONBody
from msgspec import UNSET

from saltgate.billing.users import rules
from saltgate.billing.users.oidc import domains, settings
from saltgate.billing.users.oidc.schemas import ProviderSettings, SignInSettings
from saltgate.billing.users.schemas import Domain, Provider, SignInRules
from saltgate.gateway.admin.scope import PATH_SCOPE, Db, TenantScope, Warnings
from saltgate.gateway.http.dependencies import InjectedServices


class SavedSignInRules(SignInRules, frozen=True):
    warnings: Warnings = UNSET


class SavedProvider(Provider, frozen=True):
    warnings: Warnings = UNSET


class SavedDomain(Domain, frozen=True):
    warnings: Warnings = UNSET


@get()
async def get_sign_in(db: Db, services: InjectedServices, tenant_scope: TenantScope) -> SignInSettings:
    """What is required, the OpenID provider without its secret, and its domains."""
    return await db.read(settings.get_sign_in, tenant_scope, services.config.public_url)


@patch()
async def update_sign_in_rules(
    db: Db, tenant_scope: TenantScope, data: JSONBody[rules.RulesChange]
) -> SavedSignInRules:
    """Require one-time codes, or the provider. Passwords end once an owner has signed in through it."""
    return await db.change_with_warnings(SavedSignInRules, rules.change_rules, tenant_scope, data)


@put("/provider")
async def set_sign_in_provider(
    db: Db, services: InjectedServices, tenant_scope: TenantScope, data: JSONBody[ProviderSettings]
) -> SavedProvider:
    cipher = services.config.cipher
    return await db.change_with_warnings(SavedProvider, settings.set_provider, tenant_scope, data, cipher)


@delete("/provider", status_code=200)
async def remove_sign_in_provider(db: Db, tenant_scope: TenantScope) -> SavedProvider:
    """Remove the provider and end its sessions. Accounts stay, and passwords work."""
    return await db.change_with_warnings(SavedProvider, settings.remove_provider, tenant_scope)


@post("/domains/{name:str}/confirm", status_code=200)
async def confirm_sign_in_domain(db: Db, tenant_id: FromPath[str], name: FromPath[str]) -> SavedDomain:
    """Vouch that the tenant owns the domain, in place of its TXT record."""
    return await db.change_with_warnings(SavedDomain, domains.confirm_domain, tenant_id, name)


_SHARED = get_sign_in, update_sign_in_rules, set_sign_in_provider, remove_sign_in_provider
_OWN_SCOPE = {"tenant_scope": Provide(lambda: None, sync_to_thread=False)}

router = Router(
    "/",
    route_handlers=[
        Router("/sign-in", route_handlers=_SHARED, dependencies=_OWN_SCOPE),
        Router(
            "/tenants/{tenant_id:str}/sign-in",
            route_handlers=[*_SHARED, confirm_sign_in_domain],
            dependencies=PATH_SCOPE,
        ),
    ],
    tags=["Sign-in"],
)
