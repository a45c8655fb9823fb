"""What a new installation needs before it can serve. Each thing is made only if it is missing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from billing.accounts import keys, repository, tenants
from billing.accounts.schemas import NewKey, NewTenant
from billing.aliases.service import replace_aliases
from billing.prices.schemas import Price
from billing.prices.service import create_starter_price
from billing.store.installation import next_revision
from billing.store.transaction import PageRequest, Transaction
from billing.users.schemas import Link
from billing.users.service import invite_first_owner


@dataclass
class Created:
    starter_prices: list[Price]
    admin_key: str | None = None
    demo_key: str | None = None
    owner_link: Link | None = None


async def provision(
    tx: Transaction, models: Iterable[str], aliases: Mapping[str, str], *, admin_key_given: bool
) -> Created:
    await next_revision(tx)  # for its lock: of servers that start together, only one finds things missing
    await replace_aliases(tx, aliases)  # first, as a model may now have a name that was an alias
    created = Created([price for model in models if (price := await create_starter_price(tx, model))])
    if not admin_key_given and await repository.admin_key_hash(tx) is None:
        created.admin_key = await keys.replace_admin_key(tx)
    if not (await repository.list_tenants(tx, PageRequest(limit=1))).data:
        demo = await tenants.create_tenant(tx, NewTenant("demo"))
        created.demo_key = (await keys.issue_key(tx, demo.id, NewKey("demo"))).secret
    created.owner_link = await invite_first_owner(tx)
    return created
