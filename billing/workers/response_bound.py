"""The job that keeps each tenant's stored responses within their bound."""

from saltgate.billing.content import responses
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.throttling import throttled_write


async def delete_excess_responses(database: Database) -> None:
    async with database.read() as tx:
        excess = await responses.newest_in_excess(tx)
    for tenant_id, response_id in excess.items():
        has_more = True
        while has_more:
            async with throttled_write(database) as tx:
                has_more = await responses.delete_some_up_to(tx, tenant_id, response_id)
