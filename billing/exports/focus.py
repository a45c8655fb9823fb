"""The FinOps Open Cost and Usage Specification, version 1.2."""

from datetime import datetime
from typing import NamedTuple

from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar, get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.invoices import IssuedDocument, issued_documents
from saltgate.billing.exports.schemas import BATCH, Batches, Columns, Selection
from saltgate.billing.invoices.schemas import InvoiceLine, LineKind
from saltgate.billing.invoices.usage_lines import usage_line
from saltgate.billing.metering.metered import MeteredUsage
from saltgate.billing.metering.repository import IS_PRICED, rollups_between
from saltgate.billing.metering.rollups import Rollup, without_members
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.prices.list_rates import ListRates
from saltgate.billing.prices.meters import METERS

_COLUMNS: Columns = {
    "BillingAccountId": "code",
    "BillingAccountName": "text",
    "BillingCurrency": "code",
    "BillingPeriodStart": "time",
    "BillingPeriodEnd": "time",
    "InvoiceIssuerName": "text",
    "ProviderName": "text",
    "PublisherName": "text",
    "ServiceName": "code",
    "ServiceCategory": "code",
    "ServiceSubcategory": "code",
    "ChargeCategory": "code",
    "ChargeFrequency": "code",
    "ChargeClass": "code",
    "ChargeDescription": "text",
    "ChargePeriodStart": "time",
    "ChargePeriodEnd": "time",
    "BilledCost": "amount",
    "EffectiveCost": "amount",
    "ListCost": "amount",
    "ContractedCost": "amount",
    "PricingCategory": "code",
    "PricingQuantity": "amount",
    "PricingUnit": "code",
    "ListUnitPrice": "amount",
    "ContractedUnitPrice": "amount",
    "SkuId": "text",
    "SkuPriceId": "code",
    "ConsumedQuantity": "amount",
    "ConsumedUnit": "code",
    "InvoiceId": "code",  # rows that share one must sum to that invoice, so usage alone has none
}
_OURS: Columns = {"x_Model": "text", "x_TokenClass": "code", "x_CacheTtl": "code", "x_ServiceTier": "code"}

USAGE_COLUMNS: Columns = {**_COLUMNS, "SubAccountId": "code", "SubAccountName": "text", **_OURS}
INVOICE_COLUMNS: Columns = {**_COLUMNS, **_OURS, "x_PurchaseOrder": "text"}

_CHARGES: dict[LineKind, tuple[str, str]] = {
    "usage": ("Usage", "Usage-Based"),
    "fee": ("Purchase", "Recurring"),
    "reservation": ("Purchase", "Recurring"),
    "minimum": ("Adjustment", "Recurring"),
    "commitment": ("Adjustment", "One-Time"),
    "one_off": ("Purchase", "One-Time"),
    "recurring": ("Purchase", "Recurring"),
    "promotion": ("Credit", "One-Time"),
    "included_credit": ("Credit", "Recurring"),
    "discount": ("Credit", "Usage-Based"),
    "credit": ("Credit", "One-Time"),
    "tax": ("Tax", "One-Time"),
}
_SERVICE = "LLM inference", "AI and Machine Learning", "Generative AI"
_NAMELESS_SELLER = "Saltgate"


class _BillingPeriod(NamedTuple):
    tenant_id: str
    buyer: str | None
    currency: str
    start: datetime
    end: datetime
    seller: str | None
    is_correction: bool = False


async def usage_rows(database: Database, selection: Selection) -> Batches:
    """A row for each rollup, whoever served it, with its exact cost. API keys are the sub-accounts."""
    async with database.read() as tx:
        names, seller = await NamesById.read(tx, selection.tenant_id), (await get_settings(tx)).seller.name
        calendar, start = await get_calendar(tx), selection.start and round_down(selection.start)
        where = await rollups_between(tx, selection.tenant_id, start, selection.end)
    where += selection.records.rollup_conditions()
    rates = ListRates()

    def row(one: Rollup) -> tuple[object, ...]:
        price = rates.paid[one.price_id]
        metered = MeteredUsage(one.start, price, one.tier, one.meter, one.ttl, one.quantity)
        buyer, month = names.tenants.get(one.tenant_id), calendar.month_of(one.start)
        bill = _BillingPeriod(one.tenant_id, buyer, price.currency, month.start, month.end, seller)
        line = usage_line(metered, metered.cost, one.start + QUARTER_HOUR)
        return _row(bill, line, rates, None, one.key_id, names.keys.get(one.key_id))

    batches = database.batches(usage_rollups, Rollup, *where, IS_PRICED, size=BATCH // 4)
    async for rollups in without_members(batches):
        async with database.read() as tx:
            await rates.load(tx, (one.price_id for one in rollups))
        yield [row(one) for one in rollups]


async def invoice_rows(database: Database, selection: Selection) -> Batches:
    rates = ListRates()
    async for documents in issued_documents(database, selection):
        lines = [(one, line) for one in documents for line in one.lines]
        async with database.read() as tx:
            await rates.load(tx, (line.price_id for _, line in lines if line.price_id))
        yield [
            (*_row(_bill_of(one), line, rates, one.document.number), one.invoice.purchase_order)
            for one, line in lines
        ]


def _bill_of(issued: IssuedDocument) -> _BillingPeriod:
    invoice, note = issued
    period = invoice.period_start, invoice.period_end
    return _BillingPeriod(
        invoice.tenant_id, invoice.buyer.name, invoice.currency, *period, invoice.seller.name, bool(note)
    )


def _row(bill: _BillingPeriod, line: InvoiceLine, rates: ListRates, *more: object) -> tuple[object, ...]:
    exact = at_list = line.amount
    list_rate = line.unit_price
    if line.price_id and line.tier and line.meter:
        list_rate = rates.rate(line.price_id, line.tier, line.meter, line.ttl or "")
    if line.meter and line.quantity and line.unit_price is not None and list_rate is not None:
        at_list, exact = (
            METERS[line.meter].cost(rate, line.quantity) for rate in (list_rate, line.unit_price)
        )
    cells = (
        *(bill.tenant_id, bill.buyer, bill.currency, *_whole_seconds(bill.start, bill.end)),
        *[bill.seller or _NAMELESS_SELLER] * 3,
        *_SERVICE,
        *(*_CHARGES[line.kind], "Correction" if bill.is_correction else None, line.description),
        *_whole_seconds(line.period_start, line.period_end),
        *(line.amount, line.amount, at_list, exact),
        *_pricing(line, list_rate),
        *more,
        *(line.model, line.meter, line.ttl, line.tier),
    )
    return tuple(map(_with_a_point, cells))


def _with_a_point(cell: object) -> object:
    """Give a whole amount a decimal point, or a reader would take its column for integers."""
    return f"{cell}.0" if isinstance(cell, Amount) and "." not in str(cell) else cell


def _pricing(line: InvoiceLine, list_rate: Amount | None) -> tuple[object, ...]:
    if _CHARGES[line.kind][0] == "Purchase":
        sku: str = "plan" if line.kind == "fee" else line.kind
        # A unit price must not be negative, so a correction has a negative quantity.
        quantity = Amount(line.quantity or (-1 if line.amount < Amount() else 1))
        price = line.unit_price or line.amount * quantity
        return "Standard", quantity, "Units", price, price, sku, sku, None, None
    if line.meter is None or line.quantity is None:
        return (None,) * 9
    meter, sku = METERS[line.meter], "/".join(filter(None, (line.tier, line.meter, line.ttl)))
    unit = meter.unit.title()
    return (
        *("Standard", meter.cost(Amount(1), line.quantity), f"{meter.per} {unit}".removeprefix("1 ")),
        *(list_rate, line.unit_price),
        *(f"{line.model}/{sku}", f"{line.price_id}/{sku}", Amount(line.quantity), unit),
    )


def _whole_seconds(*moments: datetime) -> list[datetime]:
    return [moment.replace(microsecond=0) for moment in moments]
