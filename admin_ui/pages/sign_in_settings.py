"""How the operator's users sign in, and each tenant's: what is required, the provider and its domains."""

from msgspec.structs import asdict

from saltgate.admin_ui.access import OPERATOR_OWNERS, OWNERS
from saltgate.admin_ui.forms.fields import Choice, CommaList, Field, Paragraph, Password
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Method, Page, Show, View, Visit, form_view
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users import codes, repository, rules
from saltgate.billing.users.oidc import accounts, domains, settings
from saltgate.billing.users.oidc.schemas import ProviderSettings, SignInSettings
from saltgate.billing.users.schemas import ROLE_NAMES, Domain, Provider, SignInRules
from saltgate.billing.users.service import place_of


class _RoleLines(Paragraph):
    """Lines such as `finance = billing`. A value may have `=` in it, as an LDAP name does."""

    def parse(self, typed: str) -> dict[str, str]:
        lines = [line.rpartition("=") for line in typed.splitlines() if line.strip()]
        roles = {value.strip(): role.strip().lower().replace("-", "_") for value, _, role in lines}
        if "" in roles or len(roles) < len(lines) or not set(roles.values()) <= ROLE_NAMES.keys():
            raise ValueError("Expected each value once, then = and owner, billing or read_only")
        return roles

    def text_of(self, value: dict[str, str]) -> str:
        return "\n".join(f"{one} = {role}" for one, role in value.items())


_NEED = {False: "Optional", True: "Required"}
_RULES = [
    Choice("requires_codes", "One-time codes", options=_NEED, required=True),
    Choice("requires_provider", "Provider, in place of passwords", options=_NEED, required=True),
]
_PROVIDER: list[Field | str] = [
    Field("issuer", "Issuer", "Such as https://example.okta.com.", required=True, is_wide=True),
    Field("client_id", "Client ID", required=True),
    Password(
        "client_secret",
        "Client secret",
        "Never shown again. Empty keeps the stored one.",
        attributes={"autocomplete": "new-password"},
    ),
    CommaList("domains", "Domains", "Of your people's addresses, with commas between.", required=True),
    CommaList("scopes", "More scopes", "Besides openid and email, such as groups.", if_empty=[]),
    "Roles, set at each sign-in",
    Field("role_claim", "Claim", "Such as groups, email or realm_access.roles.", required=True),
    Choice("default_role", "Role if no value matches", options=ROLE_NAMES, blank="None: refuse the sign-in"),
    _RoleLines("roles", "Values and roles", "One on each line, such as finance = billing.", is_wide=True),
]


def settings_path(tenant_id: str | None) -> str:
    return f"/tenants/{tenant_id}/users/sign-in" if tenant_id else "/users/sign-in"


async def _show(visit: Visit, tenant_id: str | None = None) -> Page:
    current = await _current(visit, tenant_id)
    async with visit.read() as tx:
        users, enrolled = (
            await repository.list_users(tx, tenant_id),
            await codes.enrolled_users(tx, tenant_id),
        )
        bound = await accounts.bound_users(tx, current.provider) if current.provider else set()
    return visit.show(
        "sign_in_settings.html",
        tenant=await visit.tenant(tenant_id) if tenant_id else None,
        path=settings_path(tenant_id),
        settings=current,
        users=users,
        enrolled=enrolled,
        bound=bound,
    )


async def _change_rules(visit: Visit, tenant_id: str | None = None) -> Page:
    current = await _current(visit, tenant_id)
    form = Form("What sign-in requires", _RULES, back=settings_path(tenant_id), initial=current)

    async def work(tx: Transaction) -> str:
        changed = await rules.change_rules(tx, tenant_id, form.change(rules.RulesChange))
        if changed == SignInRules(current.requires_codes, current.requires_provider):
            return ""
        code = "must set up one-time codes before anything else" if changed.requires_codes else "need no code"
        way = "must use the provider" if changed.requires_provider else "may use passwords"
        return f"All users of {await place_of(tx, tenant_id)} {way}. Those without codes {code}."

    return await visit.save(form, work, lambda said: said or "Nothing was changed.", confirm=str)


async def _set_provider(visit: Visit, tenant_id: str | None = None) -> Page:
    current = await _current(visit, tenant_id)
    async with visit.read() as tx:
        initial = await settings.settings_of(tx, current.provider) if current.provider else None
    form = Form(
        "OpenID provider",
        _PROVIDER,
        back=settings_path(tenant_id),
        intro=f"Register a web application with this redirect URI: {current.redirect_uri}"
        if current.redirect_uri
        else "It works once the operator starts the server with --public-url.",
        initial=asdict(initial) | {"client_secret": None} if initial else {"role_claim": "groups"},
    )

    async def work(tx: Transaction) -> Provider:
        return await settings.set_provider(tx, tenant_id, form.new(ProviderSettings), visit.gateway.cipher)

    return await visit.save(form, work, lambda provider: f"Saved the provider {provider.issuer}.")


async def _remove_provider(visit: Visit, tenant_id: str | None = None) -> Page:
    await _current(visit, tenant_id)
    intro = "Its accounts stay, and passwords work. Those who have no password will need a new link."
    form = Form(
        "Remove the provider", submit="Remove", back=settings_path(tenant_id), intro=intro, is_dangerous=True
    )
    return await visit.save(
        form, lambda tx: settings.remove_provider(tx, tenant_id), lambda one: f"Removed {one.issuer}."
    )


def _for_both(end: str, show: Show, *methods: Method) -> tuple[View, View]:
    """A page for the operator's users, and the same for a tenant's."""
    return (
        View(f"{settings_path(None)}{end}", OPERATOR_OWNERS, methods, show),
        View(f"{settings_path('{tenant_id}')}{end}", OWNERS, methods, show),
    )


show_operators, show_tenants = _for_both("", _show, "GET")
change_operators_rules, change_tenants_rules = _for_both("/rules", _change_rules, "GET", "POST")
set_operators_provider, set_tenants_provider = _for_both("/provider", _set_provider, "GET", "POST")
remove_operators_provider, remove_tenants_provider = _for_both("/remove", _remove_provider, "GET", "POST")


@form_view("/tenants/{tenant_id}/users/sign-in/prove", OWNERS)
async def prove_domain(visit: Visit, tenant_id: str) -> Page:
    intro = "This looks for the domain's TXT record, which the Sign-in page shows."
    form, proof = await _domain_form(visit, tenant_id, "Prove a domain", "Look it up", intro), ""

    async def look_up() -> None:
        nonlocal proof
        async with visit.read() as tx:
            domain = await domains.get_domain(tx, tenant_id, form.values["domain"])
        proof = await domains.find_proof(domain)

    return await visit.save(
        form,
        lambda tx: domains.confirm_domain(tx, tenant_id, form.values["domain"], proof=proof),
        _confirmed,
        check=look_up,
    )


@form_view("/tenants/{tenant_id}/users/sign-in/confirm", OPERATOR_OWNERS)
async def confirm_domain(visit: Visit, tenant_id: str) -> Page:
    name = (await visit.tenant(tenant_id)).name
    intro = f"Everyone at the domain can then be sent to the provider of {name}. Be sure that it owns it."
    form = await _domain_form(visit, tenant_id, "Confirm a domain", "Confirm domain", intro)
    return await visit.save(
        form, lambda tx: domains.confirm_domain(tx, tenant_id, form.values["domain"]), _confirmed
    )


async def _domain_form(visit: Visit, tenant_id: str, title: str, submit: str, intro: str) -> Form:
    waiting = [one.name for one in (await _current(visit, tenant_id)).domains if not one.confirmed_at]
    choice = Choice("domain", "Domain", options={name: name for name in waiting}, required=True)
    return Form(title, [choice], submit=submit, back=settings_path(tenant_id), intro=intro)


def _confirmed(domain: Domain) -> str:
    return f"{domain.name} is confirmed, so its people can sign in through the provider."


async def _current(visit: Visit, tenant_id: str | None) -> SignInSettings:
    async with visit.read() as tx:
        return await settings.get_sign_in(tx, tenant_id, visit.gateway.public_url)
