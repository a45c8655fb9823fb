from datetime import datetime

import stripe

from billing.accounts.schemas import Tenant
from billing.payments import repository
from billing.payments.api import PAGE, Attempt, StripeApi, created_since, tag_of
from billing.payments.schemas import TENANT_TAG
from billing.store.database import Database


class Customers:
    """A tenant becomes a customer at Stripe when it first has something to pay there."""

    def __init__(self, database: Database, api: StripeApi) -> None:
        self._database = database
        self._api = api

    async def known_id(self, tenant_id: str) -> str | None:
        link = await self._link(tenant_id)
        return link.customer_id if link else None

    async def up_to_date(self, tenant: Tenant, attempt: Attempt) -> str:
        """Returns the id of its customer, which has its present name and email address."""
        customer_id = await self.known_id(tenant.id) or await self._create(tenant, attempt)
        details: stripe.params.CustomerUpdateParams = {"name": tenant.legal_name or tenant.name}
        if tenant.email:
            details["email"] = tenant.email
        await self._api.v1.customers.update_async(customer_id, details)
        return customer_id

    async def _create(self, tenant: Tenant, attempt: Attempt) -> str:
        earlier = await self._link(tenant.id)
        async with self._database.write() as tx:
            await repository.begin_link(tx, tenant.id, self._api.mode)
        customer = await self._find(tenant.id, earlier.asked_at) if earlier else None
        if customer is None:
            customer = await self._api.v1.customers.create_async(
                {"metadata": {TENANT_TAG: tenant.id}}, attempt.options("customer")
            )
        async with self._database.write() as tx:
            return await repository.finish_link(tx, tenant.id, self._api.mode, customer.id)

    async def _find(self, tenant_id: str, asked_at: datetime) -> stripe.Customer | None:
        # A list, because Stripe's search lags behind its writes.
        recent = await self._api.v1.customers.list_async(
            {"created": {"gte": created_since(asked_at)}, "limit": PAGE}
        )
        theirs = (one async for one in recent.auto_paging_iter() if tag_of(one, TENANT_TAG) == tenant_id)
        return await anext(theirs, None)

    async def _link(self, tenant_id: str) -> repository.CustomerLink | None:
        async with self._database.read() as tx:
            return await repository.find_link(tx, tenant_id, self._api.mode)
