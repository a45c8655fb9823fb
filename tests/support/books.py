import csv
import io
import json
from datetime import UTC, datetime, timedelta
from typing import get_type_hints

import msgspec
import pyarrow.parquet

from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Caller, NewKey, NewTenant
from saltgate.billing.accounts.settings import BillingSettings, Party, billing_settings
from saltgate.billing.core.amounts import decode_amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.exports.schemas import Selection
from saltgate.billing.exports.service import export_file
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.drafts import draft_invoice
from saltgate.billing.invoices.issuing import finalize_invoice
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import usage_report
from saltgate.billing.metering.schemas import Posting, UsageRecord
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.operations.reconcile import reconcile
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import create_price
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage
from tests.support.server import RATES


class Books:
    """A migrated database with a clock that moves only when told to, and shorthands for filling it."""

    def __init__(self, url):
        self.url = url
        self.now = datetime(2027, 1, 15, 12, tzinfo=UTC)
        self.database = Database(url, lambda: self.now)

    def advance(self, **span):
        self.now += timedelta(**span)

    async def do(self, job, *arguments, **options):
        async with self.database.write() as tx:
            return await job(tx, *arguments, **options)

    async def warned(self, job, *arguments, **options):
        """The result of a change, and the kinds of its warnings."""
        async with self.database.write() as tx:
            return await job(tx, *arguments, **options), [one.kind for one in tx.warnings]

    async def name_seller(self):
        """Without one no month is issued. It leaves no trace in the audit log."""
        settings = BillingSettings(seller=Party("Inference AB"))
        await self.do(lambda tx: tx.update(billing_settings, settings=settings))

    async def caller(self, currency="USD", key_limits=None, **fields):
        tenant = await self.do(create_tenant, NewTenant("Acme", currency, **fields))
        return Caller(tenant, await self.do(issue_key, tenant.id, NewKey(limits=key_limits)))

    async def price(self, rates=None, **fields):
        body = {"model": "m", "per_million": RATES | (rates or {})} | fields
        return await self.do(create_price, msgspec.convert(body, NewPrice, dec_hook=decode_amount))

    def record(self, caller, price, at=None, tier="default", units=msgspec.UNSET, **counts):
        tokens, at = Tokens(**counts), at or self.now
        return UsageRecord(
            id=new_id("req", at),
            tenant_id=caller.tenant.id,
            key_id=caller.key.id,
            model=price.model,
            route="/test",
            status="completed",
            tokens=tokens,
            units=units,
            price_id=price.id,
            tier=tier,
            cost=price.rates(tier).cost(Usage.of(tokens, units)),
            currency=price.currency,
            created_at=at,
            finished_at=at,
        )

    async def post(self, *records):
        return await commit_usage(self.database, [Posting(record) for record in records])

    async def report(self, **query):
        return await self.do(usage_report, UsageQuery(**query))

    async def balance(self, caller):
        return str((await self.do(get_tenant, caller.tenant.id)).balance)

    async def send(self, job, *arguments, **body):
        """Calls a service with its last parameter made from `body`, as a route would."""
        schema = list(get_type_hints(job).values())[-2]
        return await self.do(job, *arguments, msgspec.convert(body, schema, dec_hook=decode_amount))

    async def tenant(self, caller):
        return await self.do(get_tenant, caller.tenant.id)

    async def draft(self, caller, **body):
        return await self.send(draft_invoice, tenant_id=caller.tenant.id, **body)

    async def invoice(self, caller, **body):
        return await self.do(finalize_invoice, (await self.draft(caller, **body)).id)

    async def close(self, at):
        self.now = datetime.fromisoformat(at)
        return [await self.do(get_invoice, one) for one in await close_months(self.database)]

    async def all(self, table, struct):
        """Oldest first."""
        return (await self.do(lambda tx: tx.all(table, struct)))[::-1]

    async def export(self, dataset, file_format, **selection):
        parts = export_file(self.database, dataset, file_format, Selection(**selection)).parts
        return rows_of(b"".join([part async for part in parts]), file_format)

    async def assert_reconciled(self):
        assert (await reconcile(self.database)).differences == []


def rows_of(content, file_format):
    if file_format == "parquet":
        return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
    if file_format == "jsonl":
        return [json.loads(line) for line in content.splitlines()]
    return list(csv.DictReader(io.StringIO(content.decode(), newline="")))


def amounts(invoice):
    return [(line.kind, str(line.amount)) for line in invoice.lines]
