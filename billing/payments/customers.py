from datetime import datetime

import stripe

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.payments import repository
from saltgate.billing.payments.api import PAGE, Attempt, StripeApi, created_since, tag_of, unless_missing
from saltgate.billing.payments.schemas import TENANT_TAG


class Customers:
    """Keeps a Stripe customer for each tenant, from when it first has something to pay there."""

    def __init__(self, database: Database, api: StripeApi) -> None:
        self._database = database
        self._customers = api.v1.customers
        self._mode = api.mode

    async def known_ids(self, tenant_id: str) -> list[str]:
        """The tenant's customer ids, with earlier ones, whose invoices can still be paid."""
        link = await self._link(tenant_id)
        return [*filter(None, [link.customer_id]), *link.former_ids.split()] if link else []

    async def up_to_date(self, tenant: Tenant, attempt: Attempt) -> stripe.Customer:
        """The customer that the operator named, or else ours, with the tenant's present name and email."""
        if tenant.stripe_customer_id:
            return await self._adopt(tenant, tenant.stripe_customer_id)
        details: stripe.params.CustomerUpdateParams = {"name": tenant.legal_name or tenant.name}
        if tenant.email:
            details["email"] = tenant.email
        if (link := await self._link(tenant.id)) and link.customer_id:
            with unless_missing():
                return await self._customers.update_async(link.customer_id, details)
            async with self._database.write() as tx:
                await repository.break_link(tx, link.customer_id)
        return await self._customers.update_async(await self._create(tenant, attempt), details)

    async def get(self, customer_id: str) -> stripe.Customer:
        """A customer that the operator named. Raises `InvalidInputError` if Stripe has none with that id."""
        with unless_missing():
            if not (customer := await self._customers.retrieve_async(customer_id)).to_dict().get("deleted"):
                return customer
        problem = f"is {customer_id}, and Stripe has no such customer in {self._mode} mode."
        raise InvalidInputError.of("stripe_customer_id", problem)

    async def _adopt(self, tenant: Tenant, customer_id: str) -> stripe.Customer:
        """Use a customer whose data is not ours to change. It only gets an email address if it has none."""
        customer = await self.get(customer_id)
        async with self._database.write() as tx:
            await repository.remember_customer(tx, tenant.id, self._mode, customer_id)
        if tenant.email and not email_of(customer):
            return await self._customers.update_async(customer_id, {"email": tenant.email})
        return customer

    async def _create(self, tenant: Tenant, attempt: Attempt) -> str:
        earlier = await self._link(tenant.id)
        async with self._database.write() as tx:
            await repository.begin_link(tx, tenant.id, self._mode)
        customer = await self._find(tenant.id, earlier.asked_at) if earlier else None
        if customer is None:
            options = attempt.options("customer", earlier.former_ids if earlier else "")
            customer = await self._customers.create_async({"metadata": {TENANT_TAG: tenant.id}}, options)
        async with self._database.write() as tx:
            return await repository.finish_link(tx, tenant.id, self._mode, customer.id)

    async def _find(self, tenant_id: str, asked_at: datetime) -> stripe.Customer | None:
        # A list, because Stripe's search lags behind its writes.
        recent = await self._customers.list_async(
            {"created": {"gte": created_since(asked_at)}, "limit": PAGE}
        )
        theirs = (one async for one in recent.auto_paging_iter() if tag_of(one, TENANT_TAG) == tenant_id)
        return await anext(theirs, None)

    async def _link(self, tenant_id: str) -> repository.CustomerLink | None:
        async with self._database.read() as tx:
            return await repository.find_link(tx, tenant_id, self._mode)


def email_of(customer: stripe.Customer) -> str | None:
    address: str | None = customer.to_dict().get("email")
    return address
