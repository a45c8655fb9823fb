from functools import partial

import click

from saltgate.billing.accounts.audit_log import AuditEntry, AuditQuery, list_entries
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.query import parse_range
from saltgate.gateway.cli.jobs import database_report, every_page


@click.command()
@click.option("--tenant", help="Only what concerns this one: an id or a name.")
@click.option("--action", help="Such as key.rotate, or key for all of them.")
@click.option("--actor", help="Who did it: an actor, an email address, cli or admin-key.")
@click.option("--target-id", metavar="ID", help="What was changed.")
@click.option("--from", "start", default="", metavar="TIME", help="Or a date, in the billing time zone.")
@click.option("--to", "end", default="", metavar="TIME", help="Likewise, and not included.")
@database_report
async def audit(tx: Transaction, start: str, end: str, **filters: str | None) -> list[AuditEntry]:
    """List what was changed, by whom and from what, newest first."""
    span = parse_range(start, end, (await get_settings(tx)).timezone)
    return await every_page(partial(list_entries, tx, AuditQuery(**filters, start=span[0], end=span[1])))
