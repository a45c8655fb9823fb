"""The parameters that choose among invoices, for their list, their totals and their export alike."""

from typing import Annotated

from litestar.di import NamedDependency, Provide
from litestar.params import FromQuery, QueryParameter, SkipValidation

from saltgate.billing.invoices.listing import InvoiceFilter, MonthOf
from saltgate.billing.invoices.schemas import StatusFilter
from saltgate.gateway.admin.scope import IsOperator, TenantScope

WantedInvoices = NamedDependency[SkipValidation[InvoiceFilter]]

_MONTH = "A billing month, such as 2027-01."
_BY = "Whether `month` is that of issue, that in which the period billed ends, or that of voiding."


def _wanted(
    tenant_scope: TenantScope,
    is_operator: IsOperator,
    status: FromQuery[StatusFilter | None] = None,
    month: Annotated[str, QueryParameter(description=_MONTH)] = "",
    by: Annotated[MonthOf, QueryParameter(description=_BY)] = "issued",
    currency: FromQuery[str] = "",
) -> InvoiceFilter:
    return InvoiceFilter(tenant_scope, status, month, by, currency, drafts=is_operator)


INVOICE_FILTERS = {"wanted": Provide(_wanted, sync_to_thread=False)}
