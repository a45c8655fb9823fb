from pathlib import Path
from typing import get_args

import click

from saltgate.billing.accounts.repository import tenant_id_of
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.summary import SummaryFormat, summary_file
from saltgate.billing.metering.query import USUAL_TOP, UsageQuery
from saltgate.billing.metering.summary import UsageSummary, usage_summary
from saltgate.gateway.cli.files import OUTPUT, format_by_name, writing
from saltgate.gateway.cli.jobs import database_command
from saltgate.gateway.cli.settings import choice_of


@click.command()
@click.option("--tenant", help="Only this one's: an id or a name.")
@click.option("--key", "key_id", metavar="KEY_ID", help="Only this key's.")
@click.option("--model", help="Only this model's.")
@click.option("--end-user", help="Only this end user's.")
@click.option("--tag", help="Only that of requests with this tag.")
@click.option("--from", "start", default="", metavar="TIME", help="Or a date.")
@click.option("--to", "end", default="", metavar="TIME", help="Not included.")
@click.option(
    "--timezone", default="", help="Of dates, and of times without an offset.  [default: billing's]"
)
@click.option(
    "--group-by", multiple=True, help="Any of tenant, key, model and class, and end_user or tag, with commas."
)
@click.option(
    "--top", default=USUAL_TOP, show_default=True, help="How many end users or tags, dearest first."
)
@click.option("--after", metavar="NAME", help="List them by name instead, from after this one or from ''.")
@click.option("--compare", is_flag=True, help="Add the period before, up to the same point in it.")
@click.option(
    "--format", "file_format", type=choice_of(SummaryFormat), help="[default: by the file's name, or JSON]"
)
@click.option("--output", "-o", type=OUTPUT, help="A file for the groups, as a table.")
@database_command
async def usage(
    database: Database,
    tenant: str | None,
    key_id: str | None,
    model: str | None,
    end_user: str | None,
    tag: str | None,
    start: str,
    end: str,
    timezone: str,
    group_by: tuple[str, ...],
    top: int,
    after: str | None,
    compare: bool,
    file_format: SummaryFormat | None,
    output: Path | None,
) -> UsageSummary | None:
    """Sum up usage over a range of time, by group."""
    async with database.snapshot() as tx:
        query = UsageQuery.parse(
            tenant_id=None if tenant is None else await tenant_id_of(tx, tenant),
            key_id=key_id,
            model=model,
            end_user=end_user,
            tag=tag,
            top=top,
            after=after,
            start=start,
            end=end,
            group_by=group_by,
            timezone=timezone or (await get_calendar(tx)).month_of(tx.now).timezone,
        )
        if not (file_format or output):
            return await usage_summary(tx, query, compare=compare)
    suffixes: dict[str, SummaryFormat] = {f".{name}": name for name in get_args(SummaryFormat)}
    file_format = file_format or format_by_name(output, suffixes) or "csv"
    with writing(output or Path("-")) as file:
        file.write(await summary_file(database, query, file_format, compare=compare))
    return None
