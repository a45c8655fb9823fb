from datetime import UTC, datetime, timedelta

import msgspec

from billing.accounts.keys import issue_key
from billing.accounts.repository import get_tenant
from billing.accounts.schemas import Caller, NewKey, NewTenant
from billing.accounts.tenants import create_tenant
from billing.amounts import decode_amount
from billing.ids import new_id
from billing.metering.query import UsageQuery
from billing.metering.reports import usage_report
from billing.metering.schemas import Posting, UsageRecord
from billing.metering.service import commit_usage
from billing.prices.schemas import NewPrice
from billing.prices.service import create_price
from billing.store.database import Database
from billing.tokens import Tokens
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

    async def caller(self, currency="USD", key_limits=None, **fields):
        tenant = await self.do(create_tenant, NewTenant("Acme", currency, **fields))
        return Caller(tenant, await self.do(issue_key, tenant.id, NewKey(limits=key_limits)))

    async def price(self, rates=None, **fields):
        body = {"model": "m", "per_million": RATES | (rates or {})} | fields
        return await self.do(create_price, msgspec.convert(body, NewPrice, dec_hook=decode_amount))

    def record(self, caller, price, at=None, **counts):
        tokens, at = Tokens(**counts), at or self.now
        return UsageRecord(
            id=new_id("req", at),
            tenant_id=caller.tenant.id,
            key_id=caller.key.id,
            model=price.model,
            route="/test",
            status="completed",
            tokens=tokens,
            price_id=price.id,
            cost=price.per_million.cost(tokens),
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
