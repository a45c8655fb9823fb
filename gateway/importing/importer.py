"""Adds another gateway's models, tenants and keys, through the services. It changes nothing that is here."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from saltgate.billing.accounts.keys import import_key
from saltgate.billing.accounts.repository import get_tenant, key_with_hash, tenant_with_external_id
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import decode_amount, encode_amount
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.schemas import NewCost
from saltgate.billing.costs.service import create_cost
from saltgate.billing.models.repository import definitions, get_stored
from saltgate.billing.models.schemas import ModelChange, ModelDefinition
from saltgate.billing.models.service import change_model, create_model
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import all_prices
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import create_price
from saltgate.gateway.importing.history import ImportHistory
from saltgate.gateway.importing.report import Differences, Report
from saltgate.gateway.importing.schemas import ImportedKey, ImportedModel, ImportedTenant

T = TypeVar("T")

_CURRENCY = "USD"


@dataclass(frozen=True)
class Importer:
    """`fixed_admin_hash` is of an admin key from the settings, which no tenant may be given."""

    tx: Transaction
    history: ImportHistory
    cipher: Cipher
    fixed_admin_hash: bytes | None
    report: Report = field(default_factory=Report)
    differences: Differences = field(default_factory=Differences)

    async def add_models(self, models: Sequence[ImportedModel]) -> None:
        owners = _owners((await definitions(self.tx)).values())
        new = [one for one in models if self._is_new(one.definition.name, owners)]
        owners |= {one.definition.name: one.definition.name for one in new}
        await self._add_prices(new)  # first, so that no model gets a starter price beside real ones
        for model in new:
            with _naming(f"model {model.definition.name}"):
                await self._add_model(model, owners)
        for model in new:  # last, since two models may fall back on each other
            await self._add_fallbacks(model.definition, owners)
        prices = PriceBook(await all_prices(self.tx))
        for name in self.report.models.added + self.report.models.already_here:
            price = prices.latest(owners.get(name, name), _CURRENCY, None, self.tx.now)
            if name in owners and (price is None or price.starter):
                self.report.needs_price.append(name)
                meanwhile = "it is sold at a made-up starter price" if price else "its requests get a 403"
                self.differences.add(f"model {name}", f"It has no price. Until it has one, {meanwhile}.")

    async def add_tenants(self, tenants: Iterable[ImportedTenant]) -> None:
        for given in tenants:
            with _naming(given.label):
                tenant = await self._tenant_for(given)
            for key in given.keys:
                with _naming(key.label):
                    await self._add_key(tenant, key)

    async def leave_out_key(self, label: str, secret_sha256: str, cause: str) -> None:
        self.report.keys.left_out.append(label)
        self.differences.add(label, f"Left out: {cause}.")
        known = await key_with_hash(self.tx, bytes.fromhex(secret_sha256))
        if known and not known.revoked_at and not (known.expires_at and known.expires_at <= self.tx.now):
            self.differences.add(label, "It was added earlier and still works here. Revoke it to stop it.")

    def _is_new(self, name: str, owners: dict[str, str]) -> bool:
        was_imported = self.history.id_of("model", name)
        if name in owners:
            self.report.models.already_here.append(name)
            if not was_imported:
                self.differences.add(f"model {name}", "A model here has that name, and takes its requests.")
        elif was_imported:
            self.report.models.left_out.append(name)
            self.differences.add(f"model {name}", "Left out: it was imported before, and has been deleted.")
        return not (name in owners or was_imported)

    async def _add_prices(self, models: Iterable[ImportedModel]) -> None:
        prices = PriceBook(one for one in await all_prices(self.tx) if not one.starter)
        for model in models:
            name = model.definition.name
            if prices.latest(name, _CURRENCY, None, self.tx.now):
                self.differences.add(f"model {name}", "It keeps the list price that its name has here.")
            elif model.rates:
                with _naming(f"model {name}"):
                    await create_price(self.tx, _validated(NewPrice(name, model.rates)))

    async def _add_model(self, model: ImportedModel, owners: dict[str, str]) -> None:
        name, aliases = model.definition.name, model.definition.aliases
        for alias in aliases:
            if owners.setdefault(alias, name) != name:
                self.differences.add(f"alias {alias}", "Left out: another model has that name.")
        free = [alias for alias in aliases if owners[alias] == name]
        await create_model(self.tx, replace(model.definition, aliases=free, fallbacks=[]), self.cipher)
        for member, costs in model.costs.items():
            await create_cost(self.tx, _validated(NewCost(name, member, costs)))
        await self.history.add("model", name, (await get_stored(self.tx, name)).id)
        self.report.models.added.append(name)

    async def _add_fallbacks(self, model: ModelDefinition, owners: dict[str, str]) -> None:
        for name in model.fallbacks:
            if name not in owners:
                self.differences.add(f"model {model.name}", f"Its fallback {name!r} is not a model here.")
        if found := [owners[one] for one in model.fallbacks if owners.get(one, model.name) != model.name]:
            await change_model(self.tx, model.name, ModelChange(fallbacks=found), self.cipher)

    async def _tenant_for(self, given: ImportedTenant) -> Tenant:
        external_id = given.tenant.external_id
        if tenant_id := self.history.id_of("tenant", given.source_id):
            tenant = await get_tenant(self.tx, tenant_id)
        elif external_id and (found := await tenant_with_external_id(self.tx, external_id)):
            tenant, kept = found, "A tenant here has its id as external_id. It gets the keys, but no limits."
            self.differences.add(given.label, kept)
        else:
            return await self._add_tenant(given)
        if given.is_suspended and not tenant.suspended_at:
            self.differences.add(given.label, "It is blocked there, and its tenant here is not suspended.")
        self.report.tenants.already_here.append(given.label)
        return tenant

    async def _add_tenant(self, given: ImportedTenant) -> Tenant:
        tenant = await create_tenant(self.tx, _validated(given.tenant))
        await self.history.add("tenant", given.source_id, tenant.id, tenant.id)
        if given.is_suspended:
            await set_suspended(self.tx, tenant.id, suspended=True)
            self.differences.add(given.label, "It is blocked there, so its tenant is suspended.")
        self.report.tenants.added.append(given.label)
        return tenant

    async def _add_key(self, tenant: Tenant, given: ImportedKey) -> None:
        digest = given.secret_sha256
        if self.history.id_of("key", digest) or await key_with_hash(self.tx, bytes.fromhex(digest)):
            self.report.keys.already_here.append(given.label)
        elif tenant.currency != _CURRENCY:
            cause = f"its budgets are in {_CURRENCY}, and its tenant here pays in {tenant.currency}"
            await self.leave_out_key(given.label, digest, cause)
        else:
            new, admin = _validated(given.key), self.fixed_admin_hash
            key = await import_key(self.tx, tenant.id, new, digest, fixed_admin_hash=admin, hint=given.hint)
            await self.history.add("key", digest, key.id, tenant.id)
            self.report.keys.added.append(given.label)


def _owners(models: Iterable[ModelDefinition]) -> dict[str, str]:
    return {name: model.name for model in models for name in (model.name, *model.aliases)}


def _validated(value: T) -> T:
    """Applies the bounds that the API would. Only decoding checks them, and a stored value is decoded too."""
    return msgspec.convert(
        msgspec.to_builtins(value, enc_hook=encode_amount), type(value), dec_hook=decode_amount
    )


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (ConflictError, InvalidInputError, msgspec.ValidationError) as error:
        raise InvalidInputError(f"Nothing was imported, because of {subject}: {error}") from None
