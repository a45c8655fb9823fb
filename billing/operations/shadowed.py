"""Prices and limits that were set for a name before it became an alias, and so no longer apply."""

from collections.abc import Mapping
from typing import NamedTuple

from saltgate.billing.accounts.plans import all_plans
from saltgate.billing.accounts.repository import live_keys, tenants_changed_since
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.repository import all_prices


class ShadowedByAlias(NamedTuple):
    """The prices of an alias, and the ids of the tenants, keys and plans that name it but not its model."""

    alias: str
    model: str
    price_ids: list[str]
    allowing: list[str]
    limiting: list[str]


async def shadowed_by_aliases(tx: Transaction, aliases: Mapping[str, str]) -> list[ShadowedByAlias]:
    """Find prices and limits that name an alias, unless its model has been given the like."""
    if not aliases:
        return []
    prices = {
        (price.model, price.currency, price.tenant_id): price.id
        for price in sorted(await all_prices(tx), key=lambda price: price.effective_from)
        if not (
            price.starter or price.withdrawn_at or (price.effective_until and price.effective_until <= tx.now)
        )
    }
    limits = {tenant.id: tenant.limits for tenant in await tenants_changed_since(tx, -1)}
    limits |= {plan.id: plan.limits for plan in await all_plans(tx)}
    owners = [*limits.items(), *((key.id, key.limits) for key in await live_keys(tx))]
    found = (
        ShadowedByAlias(
            alias,
            model,
            [one for key, one in prices.items() if key[0] == alias and (model, *key[1:]) not in prices],
            [owner for owner, own in owners if own.allows(alias) and not own.allows(model)],
            [
                owner
                for owner, own in owners
                if own.models and alias in own.models and model not in own.models
            ],
        )
        for alias, model in aliases.items()
    )
    return [one for one in found if one.price_ids or one.allowing or one.limiting]
