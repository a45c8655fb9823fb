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

from billing.accounts import repository
from billing.amounts import encode_amount
from billing.errors import InvalidInputError
from billing.ids import is_id
from billing.store.transaction import MAX_PAGE_SIZE, Page, PageRequest, Transaction
from gateway.cli.settings import resolve_database_url, store_settings
from gateway.store import migrate, run_job

T = TypeVar("T")


def database_job(job: Callable[..., Awaitable[object]], *, changes: bool = True) -> Callable[..., None]:
    """Make a command of `job(tx, **arguments)`. Its result is printed as JSON once it is committed."""

    @store_settings
    @functools.wraps(job)
    def command(database_url: str | None, data_dir: Path, **arguments: Any) -> None:
        url = resolve_database_url(database_url, data_dir)
        migrate(url)
        result = run_job(url, functools.partial(job, **arguments), _actor() if changes else None)
        click.echo(msgspec.json.format(msgspec.json.encode(result, enc_hook=encode_amount)))

    return command


def database_report(job: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    """For a job that only reads, and may take a while: it keeps no server from writing."""
    return database_job(job, changes=False)


def _actor() -> str:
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


async def tenant_id_of(tx: Transaction, id_or_name: str) -> str:
    named = (await repository.list_tenants(tx, PageRequest(limit=2), name=id_or_name)).data
    if len(named) > 1:
        raise InvalidInputError(f"Several tenants are called {id_or_name!r}; give the id instead.")
    if named and not is_id(id_or_name):
        return named[0].id
    return (await repository.get_tenant(tx, id_or_name)).id
