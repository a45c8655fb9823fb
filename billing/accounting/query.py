from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, Self, TypeVar

from msgspec import Struct
from sqlalchemy import func, select

from saltgate.billing.accounting.figures import Figure
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_currency
from saltgate.billing.core.months import Calendar, check_month_filter
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.ledger.payments import PaymentKind, PaymentMethod

Age = Literal["not_due", "days_1_30", "days_31_60", "days_61_90", "over_90"]


@dataclass(frozen=True, kw_only=True)
class ReportQuery:
    """What a report covers: a billing `month` such as "2027-01", or a half-open range, or all time."""

    tenant_id: str | None = None
    currency: str | None = None
    month: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    figure: Figure | None = None
    age: Age | None = None
    kind: PaymentKind | None = None
    method: PaymentMethod | None = None
    invoice_id: str | None = None

    def __post_init__(self) -> None:
        check_month_filter(self.month)
        if self.month and (self.start or self.end):
            raise InvalidInputError("Give either a month or dates, and not both.", param="month")

    def take_only(self, report: str, *names: str) -> None:
        """Refuse any filter but these, by their names in the API, and those that every report takes."""
        given: dict[str, object] = {
            "from": self.start,
            "to": self.end,
            "figure": self.figure,
            "age": self.age,
        }
        given |= {"kind": self.kind, "method": self.method, "invoice_id": self.invoice_id}
        for name in (name for name, value in given.items() if value and name not in names):
            raise InvalidInputError.of(name, f"does not apply to {report}.")


class Customer(NamedTuple):
    name: str
    currency: str


@dataclass(frozen=True)
class Scope:
    """A query with its month turned into times. `customers` are by id, in order of currency and name."""

    tenant_id: str | None
    customers: dict[str, Customer]
    calendar: Calendar
    start: datetime | None
    end: datetime | None

    @classmethod
    async def of(cls, tx: Transaction, query: ReportQuery) -> Self:
        calendar, start, end = await get_calendar(tx), query.start, query.end
        if query.month:
            _, start, end, _ = calendar.month_named(query.month)
        if query.tenant_id:
            await get_tenant(tx, query.tenant_id)
        where = matching(
            tenants, id=query.tenant_id, currency=query.currency and checked_currency(query.currency)
        )
        rows = await tx.connection.execute(select(*tenants.c["id", "name", "currency"]).where(*where))
        in_order = sorted(rows, key=lambda row: (row.currency, row.name.casefold(), row.id))
        customers = {row.id: Customer(row.name, row.currency) for row in in_order}
        return cls(query.tenant_id, customers, calendar, start, end)


async def months_and_currencies(tx: Transaction, tenant_id: str | None) -> tuple[list[str], list[str]]:
    """The months since the first tenant came, and the currencies."""
    query = select(tenants.c.currency, func.min(tenants.c.created_at)).where(*matching(tenants, id=tenant_id))
    since = dict((await tx.connection.execute(query.group_by(tenants.c.currency))).all())
    months = (await get_calendar(tx)).months(min([tx.now, *since.values()]), tx.now + timedelta.resolution)
    return [month.name for month in months], sorted(since)


class ReportRow(Struct, frozen=True, kw_only=True):
    """A tenant's figures, or with no tenant, a currency's total."""

    tenant_id: str | None = None
    tenant_name: str | None = None
    currency: str


Row = TypeVar("Row", bound=ReportRow)


def amounts_of(row: ReportRow) -> dict[str, Amount]:
    return {name: value for name in row.__struct_fields__ if isinstance(value := getattr(row, name), Amount)}


def with_totals(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The total of each currency, and the rows that have any amount."""
    rows = [row for row in rows if any(amounts_of(row).values())]
    totals = []
    for currency in dict.fromkeys(row.currency for row in rows):
        its = [amounts_of(row) for row in rows if row.currency == currency]
        sums = {name: Amount.sum(one[name] for one in its) for name in its[0]}
        totals.append(type(rows[0])(currency=currency, **sums))  # type: ignore[arg-type]
    return totals, rows
