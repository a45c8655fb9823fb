"""Models as operators see them: each definition with its state, and never a key."""

from collections.abc import Mapping

from msgspec.structs import asdict

from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction
from saltgate.billing.models import repository
from saltgate.billing.models.health import PENDING, WHOLE_MODEL
from saltgate.billing.models.schemas import Member, MemberHealth, Model, ModelStatus, StoredModel
from saltgate.billing.models.upstreams import ENGINE
from saltgate.billing.prices.kinds import known_kinds
from saltgate.billing.prices.offers import ModelKind

_Health = Mapping[tuple[str, str], MemberHealth]


async def get_model(tx: Transaction, name: str) -> Model:
    return _shown(
        tx, await repository.get_stored(tx, name), await repository.health_of(tx, name), await known_kinds(tx)
    )


async def list_models(tx: Transaction, page: PageRequest) -> Page[Model]:
    stored = [one for one in (await repository.all_models(tx)).values() if one.in_force]
    older = [one for one in reversed(stored) if not page.cursor or one.id < page.cursor]
    health, kinds = await repository.health_of(tx), await known_kinds(tx)
    shown = [_shown(tx, one, health, kinds) for one in older[: page.limit]]
    return Page(shown, shown[-1].id if len(older) > page.limit else None)


def _shown(tx: Transaction, model: StoredModel, health: _Health, kinds: Mapping[str, ModelKind]) -> Model:
    definition = model.in_force
    assert definition
    whole, pending = health.get((model.name, WHOLE_MODEL)), health.get((model.name, PENDING))
    status: ModelStatus = "loading" if whole is None else "ready" if whole.state == "up" else whole.state
    if definition.draining:
        status = "draining"
    if definition.is_retired(tx.now):
        status = "retired"
    keys = model.fixed_keys if model.fixed else model.api_keys
    return Model(
        **asdict(definition),
        id=model.id,
        kind=kinds.get(model.name),
        fixed=model.fixed is not None,
        status=status,
        members=[_member(one, health.get((model.name, one)), one in keys) for one in definition.member_names],
        pending=_member(ENGINE, pending, False) if pending else None,
        created_at=model.created_at,
    )


def _member(name: str, seen: MemberHealth | None, has_api_key: bool) -> Member:
    if seen is None:
        return Member(name, None, "", None, has_api_key)
    return Member(name, seen.state, seen.detail, seen.since, has_api_key)
