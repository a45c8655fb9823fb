"""Works out what an import adds, and checks it. It only reads, so it holds up no server."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from saltgate.billing.accounts.keys import checked_secret_hash
from saltgate.billing.accounts.limits import Limits, checked_limits
from saltgate.billing.accounts.repository import get_tenant, key_with_hash, tenant_with_external_id
from saltgate.billing.accounts.schemas import NewKey, NewTenant, Tenant
from saltgate.billing.core.amounts import decode_amount, encode_amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_time
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.repository import definitions
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import all_prices
from saltgate.billing.prices.schemas import Price
from saltgate.gateway.importing.history import ImportHistory
from saltgate.gateway.importing.report import Differences, Report
from saltgate.gateway.importing.schemas import ImportedKey, ImportedModel, ImportedTenant, Plan

T = TypeVar("T")

_CURRENCY = "USD"


@dataclass(frozen=True)
class Planner:
    """`fixed_admin_hash` is of an admin key from the settings, which no tenant may be given."""

    tx: Transaction
    history: ImportHistory
    fixed_admin_hash: bytes | None
    plan: Plan = field(default_factory=Plan)
    report: Report = field(default_factory=Report)
    differences: Differences = field(default_factory=Differences)

    async def add_models(self, models: Sequence[ImportedModel]) -> list[ModelDefinition]:
        """Returns all the models that there will then be."""
        here = list((await definitions(self.tx)).values())
        owners = {name: model.name for model in here for name in (model.name, *model.aliases)}
        prices = PriceBook(await all_prices(self.tx))

        def price_of(model: ImportedModel) -> Price | None:
            name = model.definition.name
            return prices.latest(owners.get(name, name), _CURRENCY, None, self.tx.now)

        new = [one for one in models if self._is_to_add(one, owners, price_of(one))]
        owners |= {one.definition.name: one.definition.name for one in new}
        for model in new:
            self._claim_aliases(model.definition, owners)
        for model in new:
            self._add_model(model, owners, price_of(model))
        return here + [one.definition for one in self.plan.models]

    async def add_tenants(self, tenants: Iterable[ImportedTenant]) -> None:
        for given in tenants:
            if known := await self._known_tenant(given):
                self.plan.tenant_ids[given.source_id] = known.id
                self.report.tenants.already_here.append(given.label)
            else:
                with _naming(given.label):
                    _check(given.tenant)
                self.report.tenants.added.append(given.label)
            if given.is_suspended and not (known and known.suspended_at):
                state = "and its tenant here is not suspended" if known else "so its tenant is suspended"
                self.differences.add(given.label, f"It is blocked there, {state}.")
            currency = known.currency if known else _CURRENCY
            keys = [key for key in given.keys if await self._is_key_to_add(key, currency)]
            self.report.keys.added += [key.label for key in keys]
            self.plan.tenants.append(replace(given, keys=keys))

    async def leave_out_key(self, label: str, secret_sha256: str, cause: str) -> None:
        self.report.keys.left_out.append(label)
        self.differences.add(label, f"Left out: {cause}.")
        known = await key_with_hash(self.tx, bytes.fromhex(secret_sha256))
        if known and not known.revoked_at and not (known.expires_at and known.expires_at <= self.tx.now):
            self.differences.add(label, "It was added earlier and still works here. Revoke it to stop it.")

    def _leave_out_model(self, name: str, cause: str) -> None:
        self.report.models.left_out.append(name)
        self.differences.add(f"model {name}", f"Left out: {cause}.")

    def _is_to_add(self, model: ImportedModel, owners: dict[str, str], price: Price | None) -> bool:
        was_imported = self.history.id_of("model", name := model.definition.name)
        if name in owners:
            self.report.models.already_here.append(name)
            if not was_imported:
                self.differences.add(f"model {name}", "A model here has that name, and takes its requests.")
            if price is None or price.starter:
                self._needs_price(name, has_starter=price is not None)
        elif was_imported:
            self._leave_out_model(name, "it was imported before, and has been deleted")
        elif price and price.starter and not model.rates:
            self.report.needs_price.append(name)
            self._leave_out_model(name, "its name has only a starter price here. Set one, and import again")
        else:
            return True
        return False

    def _needs_price(self, name: str, *, has_starter: bool) -> None:
        self.report.needs_price.append(name)
        meanwhile = "it is sold at a made-up starter price" if has_starter else "its requests get a 403"
        self.differences.add(f"model {name}", f"It has no price. Until it has one, {meanwhile}.")

    def _claim_aliases(self, model: ModelDefinition, owners: dict[str, str]) -> None:
        for alias in model.aliases:
            if owners.setdefault(alias, model.name) != model.name:
                self.differences.add(f"alias {alias}", "Left out: another model has that name.")

    def _add_model(self, model: ImportedModel, owners: dict[str, str], price: Price | None) -> None:
        given, name, rates = model.definition, model.definition.name, model.rates
        if price and not price.starter:
            rates = None
            self.differences.add(f"model {name}", "It keeps the list price that its name has here.")
        elif rates is None:
            self._needs_price(name, has_starter=False)
        for fallback in given.fallbacks:
            if fallback not in owners:
                self.differences.add(f"model {name}", f"Its fallback {fallback!r} is not a model here.")
        aliases = [one for one in given.aliases if owners[one] == name]
        fallbacks = [owners[one] for one in given.fallbacks if owners.get(one, name) != name]
        planned = ImportedModel(replace(given, aliases=aliases, fallbacks=fallbacks), rates, model.costs)
        with _naming(f"model {name}"):
            self.plan.models.append(_validated(planned))
        self.report.models.added.append(name)

    async def _known_tenant(self, given: ImportedTenant) -> Tenant | None:
        if tenant_id := self.history.id_of("tenant", given.source_id):
            return await get_tenant(self.tx, tenant_id)
        external_id = given.tenant.external_id
        if external_id and (found := await tenant_with_external_id(self.tx, external_id)):
            kept = "A tenant here has its id as external_id. It gets the keys, but no limits."
            self.differences.add(given.label, kept)
            return found
        return None

    async def _is_key_to_add(self, given: ImportedKey, currency: str) -> bool:
        digest = given.secret_sha256
        if self.history.id_of("key", digest) or await key_with_hash(self.tx, bytes.fromhex(digest)):
            self.report.keys.already_here.append(given.label)
            return False
        if currency != _CURRENCY:
            cause = f"its budgets are in {_CURRENCY}, and its tenant here pays in {currency}"
            await self.leave_out_key(given.label, digest, cause)
            return False
        with _naming(given.label):
            _check(given.key)
            await checked_secret_hash(self.tx, digest, self.fixed_admin_hash)
        return True


def _check(new: NewTenant | NewKey) -> None:
    """Refuses now what the services would refuse when a part of the import is stored already."""
    checked_label(_validated(new).name, "name")
    checked_limits(new.limits or Limits())
    if isinstance(new, NewKey) and new.expires_at:
        checked_time(new.expires_at, "expires_at")


def _validated(value: T) -> T:
    """Applies the bounds that the API would. Only decoding checks them, and a stored value is decoded too."""
    return msgspec.convert(
        msgspec.to_builtins(value, enc_hook=encode_amount), type(value), dec_hook=decode_amount
    )


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, msgspec.ValidationError) as error:
        raise InvalidInputError(f"Nothing was imported, because of {subject}: {error}") from None
