"""Stores what an import adds, through the services, in transactions that are short enough for a server.

Each transaction also notes what it added. So the next run completes one that was interrupted.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from saltgate.billing.accounts.keys import import_key
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.schemas import NewCost
from saltgate.billing.costs.service import create_cost
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.models.repository import get_stored
from saltgate.billing.models.schemas import ModelChange
from saltgate.billing.models.service import change_model, create_model
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import create_price, note_kind
from saltgate.billing.prices.tiers import TierMultipliers
from saltgate.gateway.importing.history import note_import
from saltgate.gateway.importing.schemas import ImportedKey, ImportedModel, ImportedTenant, Plan

_KEYS_AT_ONCE = 10
# An upstream charges in full for a batch's lines, so the usual half price would be below its cost.
_NO_DISCOUNTS = TierMultipliers(flex=Amount(1), batch=Amount(1))


@dataclass(frozen=True)
class PlanWriter:
    database: Database
    actor: str
    cipher: Cipher
    fixed_admin_hash: bytes | None

    async def write(self, plan: Plan) -> None:
        for models in _with_their_fallbacks(plan.models):
            async with self._transaction(f"model {models[0].definition.name}") as tx:
                await self._add_models(tx, models)
        for given in plan.tenants:
            tenant_id, keys = plan.tenant_ids.get(given.source_id), given.keys
            while keys or not tenant_id:
                async with self._transaction(given.label) as tx:
                    tenant_id = tenant_id or await _add_tenant(tx, given)
                    await self._add_keys(tx, tenant_id, keys[:_KEYS_AT_ONCE])
                keys = keys[_KEYS_AT_ONCE:]

    async def _add_models(self, tx: Transaction, models: Sequence[ImportedModel]) -> None:
        for model in models:
            name = model.definition.name
            if kind := model.definition.stated_kind:
                await note_kind(tx, name, kind)
            if model.rates:
                await create_price(tx, NewPrice(name, model.rates, tier_multipliers=_NO_DISCOUNTS))
            await create_model(tx, replace(model.definition, fallbacks=[]), self.cipher)
            for member, costs in model.costs.items():
                await create_cost(tx, NewCost(name, member, costs))
            await note_import(tx, "model", name, (await get_stored(tx, name)).id)
        for model in models:  # last, since two models may fall back on each other
            if fallbacks := model.definition.fallbacks:
                await change_model(tx, model.definition.name, ModelChange(fallbacks=fallbacks), self.cipher)

    async def _add_keys(self, tx: Transaction, tenant_id: str, keys: Sequence[ImportedKey]) -> None:
        for given in keys:
            if given.key.expires_at and given.key.expires_at <= tx.now:
                continue  # it has expired since the plan was made
            digest, admin = given.secret_sha256, self.fixed_admin_hash
            key = await import_key(tx, tenant_id, given.key, digest, fixed_admin_hash=admin, hint=given.hint)
            await note_import(tx, "key", digest, key.id, tenant_id)

    @asynccontextmanager
    async def _transaction(self, subject: str) -> AsyncIterator[Transaction]:
        try:
            async with throttled_write(self.database, self.actor) as tx:
                yield tx
        except (ConflictError, InvalidInputError) as error:
            raise ConflictError(
                f"The import stopped at {subject}; another run adds the rest. {error}"
            ) from None


def _with_their_fallbacks(models: Sequence[ImportedModel]) -> Iterator[list[ImportedModel]]:
    """Each model with the new ones that it leads to, since a second run adds no fallback to a stored one."""
    left = {one.definition.name: one for one in models}
    while left:
        group = [left.pop(next(iter(left)))]
        for model in group:  # which grows meanwhile
            group.extend(left.pop(name) for name in model.definition.fallbacks if name in left)
        yield group


async def _add_tenant(tx: Transaction, given: ImportedTenant) -> str:
    tenant = await create_tenant(tx, given.tenant)
    await note_import(tx, "tenant", given.source_id, tenant.id, tenant.id)
    if given.is_suspended:
        await set_suspended(tx, tenant.id, suspended=True)
    return tenant.id
