"""Commands that work on the database directly, so they need no running server and no admin key."""

import functools
import getpass
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from saltgate.billing.accounts.repository import tenant_id_of
from saltgate.billing.core.amounts import encode_amount
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import installation_id
from saltgate.billing.core.store.transaction import MAX_PAGE_SIZE, Page, PageRequest, Transaction
from saltgate.billing.metering.spool import spool_folder
from saltgate.gateway.cli.settings import resolve_database_url, store_settings
from saltgate.gateway.store import migrate, with_database

T = TypeVar("T")


def database_command(work: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    """Make a command of `work(database, **arguments)`. Its result, if it has one, is printed as JSON."""

    @store_settings
    @functools.wraps(work)
    def command(database_url: str | None, data_dir: Path, **arguments: Any) -> None:
        url = resolve_database_url(database_url, data_dir)
        migrate(url)
        if (result := with_database(url, functools.partial(work, **arguments))) is not None:
            print_json(result)

    return command


def database_job(job: Callable[..., Awaitable[object]], *, changes: bool = True) -> Callable[..., None]:
    """Make a command of `job(tx, **arguments)`. Its result is printed once it is committed.

    A `tenant` argument or option, which is an id or a name, reaches the job as `tenant_id`.
    """

    @functools.wraps(job)
    async def work(database: Database, **arguments: Any) -> object:
        async with database.write(cli_actor()) if changes else database.snapshot() as tx:
            if "tenant" in arguments:
                tenant = arguments.pop("tenant")
                arguments["tenant_id"] = None if tenant is None else await tenant_id_of(tx, tenant)
            result = await job(tx, **arguments)
        for warning in tx.warnings:
            click.echo(f"Warning: {warning.message}", err=True)
        return result

    return database_command(work)


def database_report(job: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    """Make a command of a job that only reads. However long it takes, it keeps no server from writing."""
    return database_job(job, changes=False)


async def own_spool_folder(tx: Transaction) -> Path:
    """Where the running command's data folder has this installation's spools."""
    return spool_folder(click.get_current_context().params["data_dir"], await installation_id(tx))


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value, enc_hook=encode_amount)))


def cli_actor() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # as in a container that runs under a bare number
        user = str(os.getuid())
    return f"cli:{user}@{socket.gethostname()}"


async def every_page(fetch: Callable[[PageRequest], Awaitable[Page[T]]]) -> list[T]:
    page = await fetch(PageRequest(MAX_PAGE_SIZE))
    items = list(page.data)
    while page.next_cursor:
        page = await fetch(PageRequest(MAX_PAGE_SIZE, page.next_cursor))
        items += page.data
    return items
