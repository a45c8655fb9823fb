"""What a new installation needs before it can serve. Each thing is made only if it is missing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from saltgate.billing.accounts import keys, repository
from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.models.repository import all_models
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.service import record_fixed_models
from saltgate.billing.operations import tenants
from saltgate.billing.prices.offers import ModelKind
from saltgate.billing.prices.repository import was_ever_priced
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.service import create_starter_price, note_kind
from saltgate.billing.users.schemas import PasswordLink
from saltgate.billing.users.service import invite_first_owner


@dataclass
class Created:
    starter_prices: list[Price]
    unpriced_models: list[str]
    dropped_models: list[str]
    overridden_models: list[str] = field(default_factory=list)
    admin_key: str | None = None
    demo_key: str | None = None
    owner_link: PasswordLink | None = None


async def provision(
    tx: Transaction,
    models: Mapping[str, ModelDefinition],
    kinds: Mapping[str, ModelKind],
    *,
    admin_key_given: bool,
) -> Created:
    """`kinds` are those of the models' engines."""
    await next_revision(tx)  # for its lock: of servers that start together, only one finds things missing
    # First, as a model may now have a name that was an alias.
    created = Created([], [], await record_fixed_models(tx, models))
    stored = await all_models(tx)
    created.overridden_models = [name for name in models if stored[name].definition]
    for name, model in models.items():
        if kind := kinds.get(name) or model.stated_kind:
            await note_kind(tx, name, kind)
        if price := await create_starter_price(tx, name, model.offer):
            created.starter_prices.append(price)
        elif not await was_ever_priced(tx, name):
            created.unpriced_models.append(name)
    if not admin_key_given and await repository.admin_key_hash(tx) is None:
        created.admin_key = await keys.replace_admin_key(tx)
    if not (await repository.list_tenants(tx, PageRequest(limit=1))).data:
        demo = await tenants.create_tenant(tx, NewTenant("demo"))
        created.demo_key = (await keys.issue_key(tx, demo.id, NewKey("demo"))).secret
    created.owner_link = await invite_first_owner(tx)
    return created
