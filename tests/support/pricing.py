from datetime import timedelta

from saltgate.billing.prices.discounts import create_discount
from saltgate.billing.workers.catalog import Catalog


class Pricing:
    """One tenant's prices and discounts, and what a worker would charge it."""

    def __init__(self, books, caller):
        self.books, self.caller, self.catalog = books, caller, Catalog(books.database)

    async def own_price(self, input_rate, effective_from=None, **rates):
        whose = {"tenant_id": self.caller.tenant.id, "effective_from": effective_from}
        return await self.books.price({"input": input_rate} | rates, **whose)

    async def discount(self, percent, **fields):
        tenant_id = self.caller.tenant.id
        return await self.books.send(create_discount, tenant_id=tenant_id, percent=percent, **fields)

    async def in_force(self, later=timedelta(), model="m"):
        await self.catalog.refresh()
        return self.catalog.prices.in_force(model, self.caller.tenant, self.books.now + later)

    async def input_rate(self, later=timedelta(), model="m"):
        return str((await self.in_force(later, model)).per_million.input)

    async def use(self, **counts):
        """Bills a request at the price in force, and returns its cost."""
        record = self.books.record(self.caller, await self.in_force(), **counts)
        await self.books.post(record)
        return str(record.cost)

    async def warned(self, job, *arguments):
        """Makes a change, and returns its warnings by kind."""
        async with self.books.database.write() as tx:
            await job(tx, *arguments)
        return {one.kind: one.message for one in tx.warnings}
