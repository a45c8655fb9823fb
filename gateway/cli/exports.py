from pathlib import Path
from typing import Any

import click

from saltgate.billing.accounts.repository import tenant_id_of
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports import service
from saltgate.billing.exports.schemas import Dataset, Format, Selection
from saltgate.billing.invoices.listing import ALL_INVOICES, InvoiceFilter
from saltgate.billing.metering.query import parse_range
from saltgate.gateway.cli.files import OUTPUT, format_by_name, writing
from saltgate.gateway.cli.jobs import database_command
from saltgate.gateway.cli.options import invoice_filter_options
from saltgate.gateway.cli.settings import choice_of


@click.command()
@click.argument("dataset", type=choice_of(Dataset))
@click.option("--format", "file_format", type=choice_of(Format), help="[default: by the file's name, or csv]")
@click.option("--tenant", help="Only this one's: an id or a name.")
@click.option("--from", "start", default="", metavar="TIME", help="Or a date.")
@click.option("--to", "end", default="", metavar="TIME", help="Not included.")
@click.option(
    "--timezone", default="", help="Of dates, and of times without an offset.  [default: billing's]"
)
@invoice_filter_options
@click.option("--output", "-o", type=OUTPUT, default="-", help="A file.  [default: standard output]")
@database_command
async def export(
    database: Database,
    dataset: Dataset,
    file_format: Format | None,
    tenant: str | None,
    start: str,
    end: str,
    timezone: str,
    output: Path,
    **filters: Any,
) -> None:
    """Write usage or invoices to a file.

    Usage is chosen by when it was admitted, and invoices by when they were issued.
    """
    if (invoices := InvoiceFilter(**filters)) != ALL_INVOICES and dataset != "invoices":
        raise click.UsageError("--status, --month, --by and --currency are for invoices.")
    async with database.read() as tx:
        tenant_id = None if tenant is None else await tenant_id_of(tx, tenant)
        timezone = timezone or (await get_calendar(tx)).month_of(tx.now).timezone
    selection = Selection(tenant_id, *parse_range(start, end, timezone), invoices=invoices)
    suffixes = {kind.suffix: name for name, kind in service.FILE_TYPES.items()}
    file_format = file_format or format_by_name(output, suffixes) or "csv"
    with writing(output) as file:
        async for part in service.export_file(database, dataset, file_format, selection).parts:
            file.write(part)
