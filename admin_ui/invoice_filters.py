"""The filters in the address of the list of invoices, which its export reads too."""

from typing import cast, get_args

from saltgate.admin_ui.visit import Visit
from saltgate.billing.invoices.listing import InvoiceFilter, MonthOf
from saltgate.billing.invoices.schemas import StatusFilter


def chosen_invoices(visit: Visit) -> InvoiceFilter:
    """Drafts are in no books, so they show only when the operator asks for them."""
    return InvoiceFilter(
        tenant_id=visit.tenant_filter,
        status=cast(StatusFilter, visit.chosen("status", get_args(StatusFilter)) or "issued"),
        month=visit.query.get("month"),
        by=cast(MonthOf, visit.chosen("by", get_args(MonthOf)) or "issued"),
        currency=visit.query.get("currency"),
        drafts=not visit.own_tenant_id,
    )
