"""Prices and limits that were set for a name before it became an alias, and so no longer apply."""

from collections.abc import Mapping
from typing import NamedTuple

from billing.accounts.repository import live_keys, tenants_changed_since
from billing.plans.repository import all_plans
from billing.prices.repository import all_prices
from billing.store.transaction import Transaction


class Leftover(NamedTuple):
    """`allowing` has the ids of tenants, keys and plans."""

    alias: str
    model: str
    price_ids: list[str]
    allowing: list[str]


async def leftovers(tx: Transaction, aliases: Mapping[str, str]) -> list[Leftover]:
    """Each counts until the served model has been given the like."""
    if not aliases:
        return []
    prices = {
        (price.model, price.currency, price.tenant_id): price.id
        for price in sorted(await all_prices(tx), key=lambda price: price.effective_from)
        if not (price.starter or price.withdrawn_at)
    }
    limits = {tenant.id: tenant.limits for tenant in await tenants_changed_since(tx, -1)}
    limits |= {plan.id: plan.limits for plan in await all_plans(tx)}
    owners = [*limits.items(), *((key.id, key.limits) for key in await live_keys(tx))]
    found = (
        Leftover(
            alias,
            model,
            [one for key, one in prices.items() if key[0] == alias and (model, *key[1:]) not in prices],
            [owner for owner, own in owners if own.allows(alias) and not own.allows(model)],
        )
        for alias, model in aliases.items()
    )
    return [one for one in found if one.price_ids or one.allowing]
