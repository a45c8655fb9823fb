"""Checks the database: its version, settings, schema, partitions, clock, and numbers after a restore."""

from collections.abc import AsyncIterator, Iterator
from datetime import datetime

from sqlalchemy import text

from saltgate import migrations
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.durability import SEQUENCE
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.numbering import how_to_confirm, unconfirmed_series
from saltgate.billing.metering.partitions.catalog import may_change_partitions
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.doctor.host import is_writable
from saltgate.gateway.store import is_unmade, run_job

_OLDEST = {"PostgreSQL": (12,), "SQLite": (3, 35)}  # for MATERIALIZED, and for RETURNING
_CONNECTIONS_OF_A_WORKER = 16  # SQLAlchemy's pool at its fullest, and the one for group commits
_MOST_SKEW_SECONDS = 1
_MAY_WRITE_TO_THE_LOG = text(
    f"SELECT has_sequence_privilege(to_regclass('{SEQUENCE}'), 'UPDATE') IS NOT FALSE"
)


def check_database(setup: Setup) -> Iterator[Finding]:
    database = Database(url := setup.config.database_url)
    if database.file and not is_writable(database.file):
        yield Finding("FAIL", "database", f"cannot write {database.file}; mend its owner or permissions")
    elif is_unmade(url):
        advice = "if you have data already, give its --data-dir or --database-url"
        yield Finding("warn", "database", f"the first start will make {database.file}; {advice}")
    else:

        async def look(tx: Transaction) -> list[Finding]:
            own = [one async for one in _postgresql(tx, setup.config.workers)] if tx.is_postgresql else []
            return [_version(tx, database), *own, await _schema(tx)]

        try:
            yield from run_job(url, look)
        except StoreError as error:
            yield Finding("FAIL", "database", f"{error}; check --database-url, and that the database is up")


def check_numbers(setup: Setup) -> Iterator[Finding]:
    for series in run_job(setup.config.database_url, unconfirmed_series) if setup.is_migrated else ():
        text = f"since a restore, none is issued; give the last that was with {how_to_confirm(series)}"
        yield Finding("warn", f"{series.replace('_', ' ')} numbers", text)


def check_partitions(setup: Setup) -> Iterator[Finding]:
    async def lacks_the_right(tx: Transaction) -> bool:
        return tx.is_postgresql and not await may_change_partitions(tx)

    if setup.is_migrated and run_job(setup.config.database_url, lacks_the_right):
        advice = "make this user the owner of usage_records and its partitions"
        yield Finding("warn", "partitions", f"none can be made, so pruning is slow; {advice}")


def _version(tx: Transaction, database: Database) -> Finding:
    kind = "PostgreSQL" if tx.is_postgresql else "SQLite"
    version = tx.connection.dialect.server_version_info or ()
    found = f"{kind} {'.'.join(map(str, version))} at {database}"
    if version < _OLDEST[kind]:
        advice = f"{found}; upgrade to {'.'.join(map(str, _OLDEST[kind]))} or later"
        return Finding("FAIL", "database", advice)
    return Finding("ok", "database", found)


async def _schema(tx: Transaction) -> Finding:
    try:
        revision, head = await migrations.revision_of(tx), migrations.revisions()[0]
    except StoreError as error:
        return Finding("FAIL", "schema", str(error))
    if revision == head:
        return Finding("ok", "schema", f"format {head}")
    state = f"format {revision}, and this release has {head}; take a backup" if revision else "it is empty"
    if tx.is_postgresql and not await tx.connection.scalar(
        text("SELECT has_schema_privilege(current_schema(), 'CREATE')")
    ):
        advice = f"{state}; grant this user CREATE on its schema, so that it can migrate"
        return Finding("FAIL", "schema", advice)
    return Finding("warn", "schema", f"{state}; the next start migrates it, or run `saltgate migrate`")


async def _postgresql(tx: Transaction, workers: int) -> AsyncIterator[Finding]:
    async def setting(name: str) -> str:
        return str(await tx.connection.scalar(text(f"SHOW {name}")))

    if await setting("transaction_read_only") == "on":
        problem = "it takes no writes; connect to the primary, as a user who may write"
        yield Finding("FAIL", "database", problem)
    if (encoding := await setting("server_encoding")) != "UTF8":
        yield Finding("FAIL", "database", f"its encoding is {encoding}; use a database in UTF8")
    for name in ("fsync", "synchronous_commit"):
        if await setting(name) == "off":
            yield Finding("warn", "database", f"{name} is off, so a crash can lose billed usage; turn it on")
    if not await tx.connection.scalar(_MAY_WRITE_TO_THE_LOG):
        problem = f"commits of usage set the sequence {SEQUENCE}; grant this user UPDATE on it"
        yield Finding("FAIL", "database", problem)
    if (most := int(await setting("max_connections"))) < (needed := workers * _CONNECTIONS_OF_A_WORKER):
        problem = f"max_connections is {most}, and the workers may take {needed}; raise it"
        yield Finding("warn", "database", problem)
    before = system_clock()
    theirs: datetime = (await tx.connection.execute(text("SELECT clock_timestamp()"))).scalar_one()
    skew = max((before - theirs).total_seconds(), (theirs - system_clock()).total_seconds(), 0)
    if skew > _MOST_SKEW_SECONDS:
        advice = "prices, limits and leases go by the clock, so run NTP on both hosts"
        yield Finding("FAIL", "clock", f"{skew:,.1f} s from the database's; {advice}")
    else:
        yield Finding("ok", "clock", f"within {_MOST_SKEW_SECONDS} s of the database's")
