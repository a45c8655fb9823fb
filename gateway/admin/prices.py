import structlog
from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody

from billing.prices import repository, service
from billing.prices.schemas import NewPrice, Price
from billing.store.transaction import Page
from gateway.admin.scope import Actor, TenantScope
from gateway.http.dependencies import InjectedPage, InjectedServices

_log = structlog.get_logger()


@post()
async def create_price(services: InjectedServices, actor: Actor, data: JSONBody[NewPrice]) -> Price:
    """A price is never edited. A newer one takes over at its `effective_from`."""
    async with services.change(actor) as tx:
        price = await service.create_price(tx, data)
    if price.model not in services.backends:
        _log.warning(
            "price set for a model that is not served", model=price.model, served=list(services.backends)
        )
    return price


@get()
async def list_prices(
    services: InjectedServices,
    page: InjectedPage,
    tenant_scope: TenantScope,
    model: FromQuery[str | None] = None,
) -> Page[Price]:
    async with services.database.read() as tx:
        return await repository.list_prices(tx, page, model=model or None, tenant_id=tenant_scope)


@get("/{price_id:str}")
async def get_price(services: InjectedServices, price_id: FromPath[str]) -> Price:
    async with services.database.read() as tx:
        return await repository.get_price(tx, price_id)


@delete("/{price_id:str}", status_code=200)
async def withdraw_price(services: InjectedServices, actor: Actor, price_id: FromPath[str]) -> Price:
    """Only a price that has not started can be withdrawn."""
    async with services.change(actor) as tx:
        return await service.withdraw_price(tx, price_id)


router = Router(
    "/prices", route_handlers=[create_price, list_prices, get_price, withdraw_price], tags=["Prices"]
)
