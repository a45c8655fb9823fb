"""Adds, changes and removes models. Every server follows within a second."""

from collections.abc import Iterable, Mapping

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from saltgate.billing.accounts.aliases import replace_aliases
from saltgate.billing.accounts.audit import audit
from saltgate.billing.caching.repository import last_to_end
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models import repository
from saltgate.billing.models.api_keys import check_keys_stay, keys_to_store, without_keys
from saltgate.billing.models.checks import check_among, checked_definition
from saltgate.billing.models.health import PENDING, WHOLE_MODEL, forget_health
from saltgate.billing.models.schemas import EngineMember, ModelChange, ModelDefinition, StoredModel
from saltgate.billing.prices.kinds import await_kind, forget_kind


async def proposed_model(tx: Transaction, new: ModelDefinition) -> ModelDefinition:
    """What `create_model` would store. It changes nothing."""
    model, others = checked_definition(new), await repository.definitions(tx)
    if model.name in others:
        raise ConflictError(f"There is a model called {model.name!r} already.", param="name")
    check_among(model, others)
    return model


async def create_model(tx: Transaction, new: ModelDefinition, cipher: Cipher) -> None:
    await lock_installation(tx)
    model = await proposed_model(tx, new)
    stored = (await repository.all_models(tx)).get(model.name) or repository.blank(tx, model.name)
    await _save(tx, stored, model, cipher)
    await audit(tx, "model.create", None, stored.id, without_keys(model))


async def proposed_change(tx: Transaction, name: str, change: ModelChange) -> ModelDefinition:
    """What `change_model` would store. It changes nothing."""
    stored, before = await _changeable(tx, name)
    values = {field: value for field, value in asdict(change).items() if value is not UNSET}
    implied: dict[str, object] = {"settings": {}, "engine": EngineMember()} if change.source is None else {}
    implied |= {"successor": None} if change.retires_at is None else {}
    model = checked_definition(replace(before, **implied | values), before.upstreams)
    others = await repository.definitions(tx)
    del others[name]
    check_among(model, others, before)
    check_keys_stay(stored, model)
    return model


async def change_model(
    tx: Transaction, name: str, change: ModelChange, cipher: Cipher, *, force: bool = False
) -> None:
    await lock_installation(tx)
    model, stored = await proposed_change(tx, name, change), await repository.get_stored(tx, name)
    if not force and (change.source is None or change.retires_at):
        await _check_leases_outlast(tx, model)
    await _save(tx, stored, model, cipher)
    before = stored.definition and without_keys(stored.definition)
    asked = replace(change, upstreams=without_keys(model).upstreams) if change.upstreams else change
    rekeyed = [one.name for one in model.upstreams if one.api_key is not UNSET] or UNSET
    done = _Changed(**asdict(asked), name=name, keys_changed_for=rekeyed)
    await audit(tx, "model.update", None, stored.id, done, before=before)


async def delete_model(tx: Transaction, name: str, *, force: bool = False) -> None:
    """Its records, prices and costs stay. Requests that are running go on to their end."""
    await lock_installation(tx)
    stored, model = await _changeable(tx, name)
    for other in (await repository.definitions(tx)).values():
        if name in (*other.fallbacks, other.successor):
            role = "the successor" if name == other.successor else "a fallback"
            raise ConflictError(f"{name!r} is {role} of {other.name!r}; change that first.")
    if not force:
        await _check_leases_outlast(tx, replace(model, source=None))
    await repository.save(tx, replace(stored, definition=None, api_keys={}, loaded=None))
    await _tidy_up_after(tx, name)
    await audit(tx, "model.delete", None, stored.id, before=model)


async def record_fixed_models(tx: Transaction, fixed: Mapping[str, ModelDefinition]) -> list[str]:
    """Stores the models of a starting server's settings. Returns those that are served no more."""
    await lock_installation(tx)
    known, gone = await repository.all_models(tx), []
    for name in dict.fromkeys([*known, *fixed]):
        stored, model = known.get(name) or repository.blank(tx, name), fixed.get(name)
        keys = [one.name for one in model.upstreams if one.api_key] if model else []
        if (wanted := replace(stored, fixed=model and without_keys(model), fixed_keys=keys)) != stored:
            await repository.save(tx, wanted)
            await _tidy_up_after(tx, name)
            gone += [] if wanted.in_force else [name]
    await _store_aliases(tx, (await repository.definitions(tx)).values())
    return gone


class _Changed(ModelChange, frozen=True, kw_only=True):
    name: str
    keys_changed_for: list[str] | UnsetType  # the members' names, never their keys


async def _changeable(tx: Transaction, name: str) -> tuple[StoredModel, ModelDefinition]:
    stored = await repository.get_stored(tx, name)
    if stored.fixed or not stored.definition:
        raise ConflictError(f"{name!r} is fixed by the server's flags or saltgate.toml; change it there.")
    return stored, stored.definition


async def _check_leases_outlast(tx: Transaction, model: ModelDefinition) -> None:
    """Refuses to take an engine away while it keeps a cache that tenants have paid for."""
    ends_at = model.retires_at if model.source else tx.now
    if ends_at and (lease := await last_to_end(tx, model.name)) and lease[1] > ends_at:
        raise ConflictError(
            f"Tenants have paid for {model.name!r} to keep their caches until {lease[1]:%Y-%m-%d %H:%M} UTC. "
            "Retire it after that, or use force."
        )


async def _save(tx: Transaction, stored: StoredModel, model: ModelDefinition, cipher: Cipher) -> None:
    keys = await keys_to_store(tx, stored, model, cipher)
    loaded = stored.loaded if model.source else None
    await repository.save(tx, replace(stored, definition=without_keys(model), api_keys=keys, loaded=loaded))
    await _tidy_up_after(tx, model.name)


async def _tidy_up_after(tx: Transaction, name: str) -> None:
    everyone = await repository.definitions(tx)
    model = everyone.get(name)
    pending = [PENDING] if model and model.source else []
    await forget_health(tx, name, but=[WHOLE_MODEL, *pending, *model.member_names] if model else [])
    await (await_kind if model else forget_kind)(tx, name)
    await _store_aliases(tx, everyone.values())


async def _store_aliases(tx: Transaction, everyone: Iterable[ModelDefinition]) -> None:
    await replace_aliases(tx, {alias: one.name for one in everyone for alias in one.aliases})
