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

from billing.amounts import encode_amount
from billing.store.database import Database
from billing.store.transaction import MAX_PAGE_SIZE, Page, PageRequest
from gateway.cli.settings import resolve_database_url, store_settings
from gateway.store import in_transaction, migrate, with_database

T = TypeVar("T")


def database_command(work: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    """Make a command of `work(database, **arguments)`. Its result, if it has one, is printed as JSON."""

    @store_settings
    @functools.wraps(work)
    def command(database_url: str | None, data_dir: Path, **arguments: Any) -> None:
        url = resolve_database_url(database_url, data_dir)
        migrate(url)
        if (result := with_database(url, functools.partial(work, **arguments))) is not None:
            click.echo(msgspec.json.format(msgspec.json.encode(result, enc_hook=encode_amount)))

    return command


def database_job(job: Callable[..., Awaitable[object]], *, changes: bool = True) -> Callable[..., None]:
    """Make a command of `job(tx, **arguments)`. Its result is printed once it is committed."""

    @functools.wraps(job)
    async def work(database: Database, **arguments: Any) -> object:
        return await in_transaction(
            database, functools.partial(job, **arguments), cli_actor() if changes else None
        )

    return database_command(work)


def database_report(job: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    """For a job that only reads, and may take a while: it keeps no server from writing."""
    return database_job(job, changes=False)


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
