"""The downloads behind the pages' Export menus."""

from typing import cast, get_args

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.invoice_filters import chosen_invoices
from saltgate.admin_ui.record_filters import chosen_records, chosen_span
from saltgate.admin_ui.visit import Answer, Visit, view
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.exports.schemas import Dataset, Format, Selection
from saltgate.billing.exports.service import export_file
from saltgate.billing.invoices.listing import ALL_INVOICES
from saltgate.billing.metering.filters import ALL_RECORDS


@view("/export", EVERYONE)
async def export(visit: Visit) -> Answer:
    given = visit.query
    for name, choices in (("dataset", get_args(Dataset)), ("format", get_args(Format))):
        if given.get(name) not in choices:
            raise InvalidInputError(f"'{name}' takes {', '.join(choices)}.")
    records = chosen_records(visit) if given["dataset"] == "usage" else ALL_RECORDS
    invoices = chosen_invoices(visit) if given["dataset"] == "invoices" else ALL_INVOICES
    selection = Selection(visit.tenant_filter, *chosen_span(visit), records, invoices)
    dataset, file_format = cast(Dataset, given["dataset"]), cast(Format, given["format"])
    file = export_file(visit.gateway.database, dataset, file_format, selection)
    return visit.gateway.export(visit.own_tenant_id, file)
