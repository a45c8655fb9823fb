"""Importing prices from a file, which is checked and tried on last month's bills first."""

import asyncio
import base64

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.forms.fields import Choice, Upload
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.costs.warnings import with_cost_warnings
from saltgate.billing.invoices.repricing import reprice_last_month
from saltgate.billing.prices.importing.schemas import ImportOptions
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table

_MOST_FILE_BYTES = 1024 * 1024


@form_view("/prices/import", OPERATOR_BILLING)
async def import_price_list(visit: Visit) -> Page:
    form = Form(
        "Import prices",
        [
            Upload(
                "file",
                "CSV file",
                "As your spreadsheet saves it.",
                is_wide=True,
                attributes={"accept": ".csv,.tsv,.txt"},
            ),
            Choice(
                "decimal",
                "Decimal mark",
                options={"point": "Point: 1.25", "comma": "Comma: 1,25"},
                blank="As the file shows",
            ),
            Choice(
                "date_order",
                "Dates",
                options={"dmy": "Day first", "mdy": "Month first"},
                blank="As the file shows",
            ),
        ],
        back="/prices",
    )
    # A browser cannot be given a file back, so the page carries the one that was checked.
    content, is_new = _file_of(visit)
    kept = base64.urlsafe_b64encode(content).decode() if len(content) <= _MOST_FILE_BYTES else ""

    async def act() -> Page:
        if not 0 < len(content) <= _MOST_FILE_BYTES:
            raise InvalidInputError("Choose a file that is not empty, of up to 1 MB.", param="file")
        table = await asyncio.to_thread(read_table, content)
        dry_run = is_new or not visit.was_pressed("save")
        options = ImportOptions(dry_run, form.values["decimal"], form.values["date_order"])
        async with visit.read() if options.dry_run else visit.change() as tx:
            result = await import_prices(tx, table, options)
        if result.applied:
            return visit.go("/prices", f"Prices imported: {len(result.prices):,}.")
        async with visit.read() as tx:
            result = await with_cost_warnings(tx, result)
            repricing = await reprice_last_month(tx, [one.price for one in result.prices])
            names = await NamesById.read(tx, None)
        status = 400 if result.errors else 200
        return visit.show(
            "price_import.html", status, form=form, kept=kept, result=result, repricing=repricing, names=names
        )

    return await visit.submit(form, act, "price_import.html", kept=kept, result=None)


def _file_of(visit: Visit) -> tuple[bytes, bool]:
    """The content of the file to import, and whether it was chosen just now."""
    posted = visit.posted or {}
    if isinstance(chosen := posted.get("file"), bytes) and chosen:
        return chosen, True
    try:
        return base64.urlsafe_b64decode(posted.get("kept", "")), False
    except ValueError:
        return b"", False
