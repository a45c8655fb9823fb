import asyncio
from typing import Any

import structlog
from litestar import Request, Response, Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.costs.warnings import MarginWarning, warnings_for_prices, with_cost_warnings
from saltgate.billing.invoices.repricing import Repricing, reprice_last_month
from saltgate.billing.prices import repository, service
from saltgate.billing.prices.importing.schemas import DateOrder, DecimalMark, ImportOptions, PriceImport
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from saltgate.billing.prices.schemas import NewPrice, Price
from saltgate.gateway.admin.scope import Actor, Db, TenantScope
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices
from saltgate.gateway.http.errors import error_body

_log = structlog.get_logger()


class PriceWithWarnings(Price, frozen=True):
    """A price that was just set. It has `warnings` only if it is below a member's cost."""

    warnings: list[MarginWarning] | UnsetType = UNSET


@post()
async def create_price(
    services: InjectedServices, actor: Actor, data: JSONBody[NewPrice]
) -> PriceWithWarnings:
    """Set a price. Prices are never edited: a newer one takes over at its `effective_from`."""
    async with services.change(actor) as tx:
        price = await service.create_price(tx, data)
        warnings = await warnings_for_prices(tx, [price])
    if price.model not in services.models.served:
        _log.warning(
            "price set for a model that is not served", model=price.model, served=list(services.models.served)
        )
    return PriceWithWarnings(**asdict(price), warnings=warnings or UNSET)


@post("/preview", status_code=200)
async def preview_price(services: InjectedServices, data: JSONBody[NewPrice]) -> Repricing:
    """Show what this price would have done to last month's bills, and store nothing."""
    async with services.database.snapshot() as tx:
        return await reprice_last_month(tx, [await service.checked_price(tx, data)])


@post("/import", status_code=200)
async def import_price_list(
    services: InjectedServices,
    actor: Actor,
    request: Request[Any, Any, Any],
    dry_run: FromQuery[bool] = False,
    decimal: FromQuery[DecimalMark | None] = None,
    date_order: FromQuery[DateOrder | None] = None,
) -> Response[PriceImport]:
    """Import the CSV file in the body. If any row has an error, nothing is stored, and a 400 lists all."""
    if request.content_type[0] == "multipart/form-data":
        raise invalid(None, "Send the file itself as the body, as with curl --data-binary @prices.csv.")
    table = await asyncio.to_thread(read_table, await request.body())
    async with services.change(actor) as tx:
        result = await with_cost_warnings(
            tx, await import_prices(tx, table, ImportOptions(dry_run, decimal, date_order))
        )
    if not result.errors:
        return Response(result)
    refusal = invalid(None, f"Nothing was imported. {result.errors[0]} See 'errors' for all of them.")
    body: Any = asdict(error_body(refusal)) | asdict(result)
    return Response(body, status_code=refusal.status)


@get()
async def list_prices(
    db: Db, page: InjectedPage, tenant_scope: TenantScope, model: FromQuery[str | None] = None
) -> Page[Price]:
    return await db.read(repository.list_prices, page, model=model or None, tenant_id=tenant_scope)


@get("/{price_id:str}")
async def get_price(db: Db, price_id: FromPath[str]) -> Price:
    return await db.read(repository.get_price, price_id)


@delete("/{price_id:str}", status_code=200)
async def withdraw_price(db: Db, price_id: FromPath[str]) -> Price:
    """Withdraw a price that has not started yet."""
    return await db.change(service.withdraw_price, price_id)


router = Router(
    "/prices",
    route_handlers=[create_price, preview_price, import_price_list, list_prices, get_price, withdraw_price],
    tags=["Prices"],
)
