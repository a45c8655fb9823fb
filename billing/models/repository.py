"""The tables of models and of their members' health, and their queries."""

from msgspec.structs import replace
from sqlalchemy import BigInteger, Column, Text, select

from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.installation import lock_installation, next_revision
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.models.schemas import EngineSpec, MemberHealth, ModelDefinition, StoredModel
from saltgate.billing.outbox.messages import enqueue

models = table_of(
    "models",
    StoredModel,
    Column("name", Text, nullable=False, unique=True),
    Column("revision", BigInteger, nullable=False),
    noun="model",
)

member_health = table_of(
    "member_health",
    MemberHealth,
    Column("model", Text, primary_key=True),
    Column("member", Text, primary_key=True),
)


async def all_models(tx: Transaction) -> dict[str, StoredModel]:
    """Every name that has been served, oldest first."""
    return {one.name: one for one in reversed(await tx.all(models, StoredModel))}


async def models_changed_since(tx: Transaction, revision: int) -> list[StoredModel]:
    return (await tx.all(models, StoredModel, models.c.revision > revision))[::-1]


async def definitions(tx: Transaction) -> dict[str, ModelDefinition]:
    """The models that there are now, fixed ones too, without their keys."""
    return {name: one.in_force for name, one in (await all_models(tx)).items() if one.in_force}


async def name_in_path(tx: Transaction, path: str) -> str:
    """The name that a URL's path stands for. A folder's has slashes that a path does not keep."""
    names, parts = await definitions(tx), [part for part in path.split("/") if part]
    alike = (name for name in names if [part for part in name.split("/") if part] == parts)
    return plain if (plain := "/".join(parts)) in names else next(alike, plain)


async def get_stored(tx: Transaction, name: str) -> StoredModel:
    found = name.isprintable() and await tx.first(models, StoredModel, models.c.name == name)
    if not (found and found.in_force):
        raise NotFoundError(f"There is no model called {name[:200]!r}.")
    return found


def blank(tx: Transaction, name: str) -> StoredModel:
    return StoredModel(new_id("mod", tx.now), name, None, {}, None, None, [], tx.now)


async def save(tx: Transaction, model: StoredModel) -> None:
    revision = await next_revision(tx)
    is_known = await tx.first(models, StoredModel, models.c.id == model.id)
    await (tx.save if is_known else tx.add)(models, model, revision=revision)
    if _retirement_of(model) != _retirement_of(is_known):
        await enqueue(tx, "retirement", model.id, None)


def _retirement_of(stored: StoredModel | None) -> tuple[object, ...]:
    model = stored.in_force if stored else None
    return (model.retires_at, model.successor) if model and model.retires_at else ()


async def note_loaded(tx: Transaction, name: str, spec: EngineSpec) -> None:
    await lock_installation(tx)
    if (model := (await all_models(tx))[name]).definition and model.loaded != spec:
        await save(tx, replace(model, loaded=spec))


async def health_of(tx: Transaction, model: str | None = None) -> dict[tuple[str, str], MemberHealth]:
    query = select(member_health).where(*matching(member_health, model=model))
    rows = (await tx.connection.execute(query)).mappings()
    return {(row["model"], row["member"]): MemberHealth(**row) for row in rows}
