"""The job that keeps each tenant's stored responses within their bound."""

import structlog

from saltgate.billing.content import responses
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.throttling import throttled_write

_log = structlog.get_logger()


async def delete_excess_responses(database: Database, most_bytes: int) -> None:
    async with database.read() as tx:
        excess = await responses.newest_in_excess(tx, most_bytes)
    for tenant_id, response_id in excess.items():
        _log.warning(
            "a tenant's oldest responses are deleted, as it has over --response-gb", tenant=tenant_id
        )
        has_more = True
        while has_more:
            async with throttled_write(database) as tx:
                has_more = await responses.delete_some_up_to(tx, tenant_id, response_id)
