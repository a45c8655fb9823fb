from typing import Annotated

from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, JSONBody, QueryParameter

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.models import reports
from saltgate.billing.models.repository import name_in_path
from saltgate.billing.models.schemas import Model, ModelChange, ModelDefinition
from saltgate.gateway.admin.scope import Actor, Db
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices

_Force = Annotated[
    bool, QueryParameter(description="Even if no member would work, or tenants would lose cache leases.")
]


@get()
async def list_served_models(db: Db, page: InjectedPage) -> Page[Model]:
    return await db.read(reports.list_models, page)


@post()
async def create_model(services: InjectedServices, actor: Actor, data: JSONBody[ModelDefinition]) -> Model:
    """Add a model. An engine loads after the answer: `status` says when it is ready."""
    return await services.model_editor.create(actor, data)


@get("/{name:path}")
async def get_served_model(db: Db, name: FromPath[str]) -> Model:
    return await db.read(reports.get_model, await db.read(name_in_path, name))


@patch("/{name:path}")
async def change_model(
    services: InjectedServices,
    db: Db,
    actor: Actor,
    name: FromPath[str],
    data: JSONBody[ModelChange],
    force: _Force = False,
) -> Model:
    """Change, drain or retire a model. Requests that are running end where they began."""
    return await services.model_editor.change(actor, await db.read(name_in_path, name), data, force=force)


@delete("/{name:path}")
async def delete_model(
    services: InjectedServices, db: Db, actor: Actor, name: FromPath[str], force: _Force = False
) -> None:
    await services.model_editor.delete(actor, await db.read(name_in_path, name), force=force)


router = Router(
    "/models",
    route_handlers=[list_served_models, create_model, get_served_model, change_model, delete_model],
    tags=["Models"],
)
