from litestar import Router, get, post
from litestar.params import FromQuery, JSONBody

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.costs import repository, service
from saltgate.billing.costs.schemas import Cost, NewCost
from saltgate.gateway.admin.scope import Db
from saltgate.gateway.http.dependencies import InjectedPage


@post("/costs")
async def create_cost(db: Db, data: JSONBody[NewCost]) -> Cost:
    """Set what a member costs. It takes over from the member's last cost, and may start in the past."""
    return await db.change(service.create_cost, data)


@get("/costs")
async def list_costs(
    db: Db, page: InjectedPage, model: FromQuery[str | None] = None, member: FromQuery[str | None] = None
) -> Page[Cost]:
    return await db.read(repository.list_costs, page, model=model or None, member=member or None)


router = Router("/", route_handlers=[create_cost, list_costs], tags=["Costs"])
