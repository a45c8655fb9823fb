"""The checklist for a new installation, or a new tenant."""

from typing import NamedTuple

from saltgate.billing.accounts.repository import list_tenants, live_keys
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.metering.repository import has_any_usage
from saltgate.billing.prices.repository import all_prices


class FirstStep(NamedTuple):
    title: str
    why: str
    path: str
    is_done: bool


async def first_steps(tx: Transaction, tenant_id: str | None) -> list[FirstStep]:
    """The steps for the operator, or for a tenant. The last is done once there is usage to show."""
    has_usage = await has_any_usage(tx, tenant_id)
    keys = [key for key in await live_keys(tx, tenant_id=tenant_id) if key.hint and not key.management]
    if tenant_id:
        return [
            FirstStep(
                "Create an API key",
                "Your programs send it with each request.",
                f"/tenants/{tenant_id}/keys",
                bool(keys),
            ),
            FirstStep("Send a request", "Copy a snippet for the SDK that you use.", "/connect", has_usage),
        ]
    # The first start makes the oldest tenant, for its `curl` line.
    tenants = (await list_tenants(tx, PageRequest(2))).data
    own_keys = len(tenants) > 1 and any(key.tenant_id != tenants[-1].id for key in keys)
    has_price = any(not price.starter for price in await all_prices(tx))
    return [
        FirstStep(
            "Create a tenant",
            "A customer or a team, with its own limits, cache and bill.",
            "/tenants/new",
            len(tenants) > 1,
        ),
        FirstStep(
            "Give it an API key",
            "It works with the OpenAI, Anthropic and Bedrock SDKs.",
            "/tenants",
            own_keys,
        ),
        FirstStep(
            "Set your prices", "Each model has a starter price until you set your own.", "/prices", has_price
        ),
        FirstStep(
            "Name the seller",
            "Your name and address go on every invoice.",
            "/settings",
            bool((await get_settings(tx)).seller.name),
        ),
        FirstStep(
            "Send a request", "Try one in the playground, and see what it costs.", "/playground", has_usage
        ),
    ]
