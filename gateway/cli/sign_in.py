from typing import Any, TextIO

import click

from saltgate.billing.core.store.installation import public_url
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users import rules
from saltgate.billing.users.oidc import domains, settings
from saltgate.billing.users.oidc.schemas import ProviderSettings, SignInSettings
from saltgate.billing.users.schemas import Domain, Provider, Role, SignInRules
from saltgate.gateway.cli.jobs import database_job, database_report
from saltgate.gateway.cli.options import from_options
from saltgate.gateway.cli.settings import choice_of, cipher_of

_tenant = click.option("--tenant", help="An id or a name. Without it, the operator's own users.")


@click.group("sign-in")
def sign_in() -> None:
    """Set up OpenID providers, and require them or one-time codes."""


@sign_in.command("show")
@_tenant
@database_report
async def show(tx: Transaction, tenant_id: str | None) -> SignInSettings:
    """Show what is required, the provider, its domains and its redirect URI."""
    return await settings.get_sign_in(tx, tenant_id, await public_url(tx))


@sign_in.command("require")
@click.option("--codes/--no-codes", "requires_codes", default=None, help="One-time codes.")
@click.option("--provider/--no-provider", "requires_provider", default=None, help="In place of passwords.")
@_tenant
@database_job
async def require(tx: Transaction, tenant_id: str | None, **options: bool | None) -> SignInRules:
    """Change what is required. With --no-provider, passwords work again."""
    return await rules.change_rules(tx, tenant_id, from_options(rules.RulesChange, {}, **options))


def _roles(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    return {value: role for value, _, role in (one.rpartition("=") for one in pairs)}


def _secret(_context: click.Context, _option: click.Parameter, file: TextIO | None) -> str | None:
    """Read before the transaction begins, since somebody may be typing it."""
    try:
        return file.read().strip() if file else None
    except UnicodeDecodeError:
        raise click.BadParameter("it is not text") from None


@sign_in.command("set-provider")
@click.option("--issuer", required=True, metavar="URL")
@click.option("--client-id", required=True)
@click.option(
    "--client-secret-file",
    "client_secret",
    type=click.File(),
    callback=_secret,
    help="Or - for standard input. Without it, the stored secret stays.",
)
@click.option("--domain", "domains", required=True, multiple=True, help="Of its users. Repeat it for others.")
@click.option("--scope", "scopes", multiple=True, help="Besides openid and email.")
@click.option("--role-claim", help="The claim that gives the role.  [default: groups]")
@click.option("--role", "roles", multiple=True, metavar="VALUE=ROLE", callback=_roles, help="Repeat it.")
@click.option("--default-role", type=choice_of(Role), help="If no value matches. With none, refuse.")
@_tenant
@database_job
async def set_provider(tx: Transaction, tenant_id: str | None, **options: Any) -> SignInSettings:
    """Set up the OpenID provider, or replace all its settings."""
    cipher = cipher_of(click.get_current_context().params["data_dir"])
    await settings.set_provider(tx, tenant_id, from_options(ProviderSettings, {}, **options), cipher)
    return await settings.get_sign_in(tx, tenant_id, await public_url(tx))


@sign_in.command("remove-provider")
@_tenant
@database_job
async def remove_provider(tx: Transaction, tenant_id: str | None) -> Provider:
    """Remove the provider and end its sessions. Accounts stay, and passwords work."""
    return await settings.remove_provider(tx, tenant_id)


@sign_in.command("confirm-domain")
@click.argument("name")
@click.option("--tenant", required=True, help="An id or a name.")
@database_job
async def confirm_domain(tx: Transaction, name: str, tenant_id: str) -> Domain:
    """Vouch that a tenant owns a domain of its provider."""
    return await domains.confirm_domain(tx, tenant_id, name)
