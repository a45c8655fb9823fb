from functools import partial

import click

from saltgate.billing.accounts import keys as service
from saltgate.billing.accounts import playground_keys, repository
from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.accounts.schemas import ApiKey, KeyChange, ListedKey, NewKey, RotatedKey, Rotation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.gateway.cli.jobs import database_job, every_page
from saltgate.gateway.cli.options import api_time, from_options, limit_options
from saltgate.gateway.cli.settings import given_secret

_name = click.option("--name", help="To tell the key from the tenant's others.")
_expires_at = click.option("--expires-at", metavar="TIME|none", help="Or a date, in the billing time zone.")
_transcript_access = click.option(
    "--transcript-access", metavar="true|false", help="Whether it may turn transcripts on, and read them."
)


def fixed_admin_hash() -> bytes | None:
    """The hash of the admin key in this command's environment or config file."""
    return hash_secret(secret) if (secret := given_secret("admin_key")) else None


@click.group()
def keys() -> None:
    """Manage tenants' API keys. TENANT is an id, a name or an external id."""


@keys.command("create")
@click.argument("tenant")
@_name
@_expires_at
@_transcript_access
@click.option(
    "--management", metavar="true|false", help="Whether it manages the tenant's keys, and calls no model."
)
@click.option("--secret-sha256", metavar="HEX", help="Import a key that exists elsewhere, by its hash.")
@limit_options
@database_job
async def create_key(
    tx: Transaction, tenant_id: str, secret_sha256: str | None, **options: str | None
) -> ApiKey:
    """Make a key. Its secret is shown only this once."""
    options["expires_at"] = await api_time(tx, "expires_at", options["expires_at"])
    new = from_options(NewKey, options)
    if secret_sha256 is None:
        return await service.issue_key(tx, tenant_id, new)
    return await service.import_key(tx, tenant_id, new, secret_sha256, fixed_admin_hash=fixed_admin_hash())


@keys.command("update")
@click.argument("key_id")
@_name
@_expires_at
@_transcript_access
@limit_options
@database_job
async def update_key(tx: Transaction, key_id: str, **options: str | None) -> ApiKey:
    """Change what the options name, and leave the rest."""
    options["expires_at"] = await api_time(tx, "expires_at", options["expires_at"])
    return await service.update_key(tx, key_id, from_options(KeyChange, options))


@keys.command("rotate")
@click.argument("key_id")
@click.option("--overlap-seconds", metavar="N", help="How long old secrets still work.  [default: 86400]")
@database_job
async def rotate_key(tx: Transaction, key_id: str, **options: str | None) -> RotatedKey:
    """Give a key a new secret. Its id, limits and usage stay."""
    return await service.rotate_key(tx, key_id, from_options(Rotation, options))


@keys.command("list")
@click.argument("tenant")
@database_job
async def list_keys(tx: Transaction, tenant_id: str) -> list[ListedKey]:
    """List a tenant's keys."""
    return await every_page(partial(repository.list_keys, tx, tenant_id))


@keys.command("revoke")
@click.argument("key_id")
@database_job
async def revoke_key(tx: Transaction, key_id: str) -> ApiKey:
    """Revoke a key. A running server refuses it within a second."""
    return await service.revoke_key(tx, key_id)


@keys.command("restore")
@click.argument("key_id")
@database_job
async def restore_key(tx: Transaction, key_id: str) -> ApiKey:
    """Undo the revocation of a playground's key. Its limits and spending stay."""
    return await playground_keys.restore_key(tx, key_id)


@click.group("admin-key")
def admin_key() -> None:
    """Manage the operator's key."""


@admin_key.command("replace")
@database_job
async def replace_admin_key(tx: Transaction) -> dict[str, str]:
    """Make a new admin key, and stop the old one."""
    if given_secret("admin_key"):
        raise click.ClickException(
            "the admin key is set by SALTGATE_ADMIN_KEY or saltgate.toml; change it there and restart"
        )
    if await repository.admin_key_hash(tx) is None:
        raise click.ClickException(
            "this database has no admin key; give the server's --data-dir or --database-url"
        )
    return {"secret": await service.replace_admin_key(tx)}
