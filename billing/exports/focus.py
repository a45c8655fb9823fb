"""The FinOps Open Cost and Usage Specification, version 1.2."""

from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from billing.accounts.names import Names
from billing.amounts import Amount
from billing.exports.invoices import Issued, issued_documents
from billing.exports.schemas import BATCH, Batches, Columns, Selection
from billing.invoices.months import Month
from billing.invoices.schemas import Line, LineKind
from billing.invoices.usage_lines import usage_line
from billing.metering.metered import Metered
from billing.metering.rollups import REQUEST_METER, WIDTH, round_down
from billing.metering.tables import usage_rollups
from billing.prices.repository import get_prices
from billing.prices.schemas import Price
from billing.settings.service import get_settings
from billing.store.database import Database
from billing.store.transaction import matching
from billing.tokens import TokenClass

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
INVOICE_COLUMNS: Columns = {**_COLUMNS, **_OURS}

_CHARGES: dict[LineKind, tuple[str, str]] = {
    "usage": ("Usage", "Usage-Based"),
    "fee": ("Purchase", "Recurring"),
    "reservation": ("Purchase", "Recurring"),
    "minimum": ("Adjustment", "Recurring"),
    "promotion": ("Credit", "One-Time"),
    "included_credit": ("Credit", "Recurring"),
    "discount": ("Credit", "Usage-Based"),
    "credit": ("Credit", "One-Time"),
    "tax": ("Tax", "One-Time"),
}
_SERVICE = "LLM inference", "AI and Machine Learning", "Generative AI"
_NAMELESS_SELLER = "Saltgate"


class _Rollup(Struct):
    tenant_id: str
    start: datetime
    billing_epoch: int
    key_id: str
    model: str
    tier: str
    price_id: str
    meter: TokenClass
    ttl: str
    quantity: int


class _Bill(NamedTuple):
    tenant_id: str
    buyer: str | None
    currency: str
    start: datetime
    end: datetime
    seller: str | None
    is_correction: bool = False


async def usage_rows(database: Database, selection: Selection) -> Batches:
    """A row for each rollup, with its exact cost. API keys are the sub-accounts."""
    async with database.read() as tx:
        names, settings = await Names.read(tx, selection.tenant_id), await get_settings(tx)
    columns = usage_rollups.c
    where = [*matching(usage_rollups, tenant_id=selection.tenant_id), columns.meter != REQUEST_METER]
    where += [columns.start >= round_down(selection.start)] if selection.start else []
    where += [columns.start < selection.end] if selection.end else []
    prices: dict[str, Price] = {}

    def row(one: _Rollup) -> tuple[object, ...]:
        metered = Metered(
            one.start, price := prices[one.price_id], one.tier, one.meter, one.ttl, one.quantity
        )
        buyer, month = names.tenants.get(one.tenant_id), Month.containing(one.start, settings.zone)
        bill = _Bill(one.tenant_id, buyer, price.currency, month.start, month.end, settings.seller.name)
        line = usage_line(metered, metered.cost, one.start + WIDTH)
        return _row(bill, line, None, one.key_id, names.keys.get(one.key_id))

    async for rollups in database.batches(usage_rollups, _Rollup, *where, size=BATCH // 4):
        if unknown := {one.price_id for one in rollups} - prices.keys():
            async with database.read() as tx:
                prices |= await get_prices(tx, unknown)
        yield [row(one) for one in rollups]


async def invoice_rows(database: Database, selection: Selection) -> Batches:
    async for documents in issued_documents(database, selection):
        yield [_row(_bill_of(one), line, one.document.number) for one in documents for line in one.lines]


def _bill_of(issued: Issued) -> _Bill:
    invoice, note = issued
    period = invoice.period_start, invoice.period_end
    return _Bill(
        invoice.tenant_id, invoice.buyer.name, invoice.currency, *period, invoice.seller.name, bool(note)
    )


def _row(bill: _Bill, line: Line, *more: object) -> tuple[object, ...]:
    exact = line.amount if line.unit_price is None else line.unit_price.per_million(line.quantity or 0)
    cells = (
        *(bill.tenant_id, bill.buyer, bill.currency, *_whole_seconds(bill.start, bill.end)),
        *[bill.seller or _NAMELESS_SELLER] * 3,
        *_SERVICE,
        *(*_CHARGES[line.kind], "Correction" if bill.is_correction else None, line.description),
        *_whole_seconds(line.period_start, line.period_end),
        *(line.amount, line.amount, exact, exact),
        *_pricing(line),
        *more,
        *(line.model, line.token_class, line.ttl, line.tier),
    )
    return tuple(map(_with_a_point, cells))


def _with_a_point(cell: object) -> object:
    """Or a reader would take a column of whole amounts for integers."""
    return f"{cell}.0" if isinstance(cell, Amount) and "." not in str(cell) else cell


def _pricing(line: Line) -> tuple[object, ...]:
    if sku := {"fee": "plan", "reservation": "reservation"}.get(line.kind):
        return "Standard", Amount(1), "Units", line.amount, line.amount, sku, sku, None, None
    if line.quantity is None:
        return (None,) * 9
    meter = "/".join(filter(None, (line.tier, line.token_class, line.ttl)))
    return (
        *(
            "Standard",
            Amount(1).per_million(line.quantity),
            "1000000 Tokens",
            line.unit_price,
            line.unit_price,
        ),
        *(f"{line.model}/{meter}", f"{line.price_id}/{meter}", Amount(line.quantity), "Tokens"),
    )


def _whole_seconds(*moments: datetime) -> list[datetime]:
    return [moment.replace(microsecond=0) for moment in moments]
