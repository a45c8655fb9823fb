import asyncio
from typing import Any

from litestar import Request, Response, Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody
from msgspec import UNSET
from msgspec.structs import asdict

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.costs.warnings import with_cost_warnings
from saltgate.billing.invoices.repricing import Repricing, reprice_last_month
from saltgate.billing.operations.pricing import set_price
from saltgate.billing.prices import endings, repository, service
from saltgate.billing.prices.importing.schemas import DateOrder, DecimalMark, ImportOptions, PriceImport
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from saltgate.billing.prices.schemas import NewEnd, NewPrice, Price
from saltgate.gateway.admin.scope import Actor, Db, TenantScope, Warnings
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices
from saltgate.gateway.http.errors import error_body


class PriceWithWarnings(Price, frozen=True):
    """A price that was just set or ended. A `below_cost` warning has the fields that the margins' have."""

    warnings: Warnings = UNSET


@post()
async def create_price(db: Db, data: JSONBody[NewPrice]) -> PriceWithWarnings:
    """Set a price. Prices are never edited: a newer one takes over at its `effective_from`."""
    return await db.change_with_warnings(PriceWithWarnings, set_price, data)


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
    """Withdraw a price that has not started yet. Nothing then changes at its start."""
    return await db.change(service.withdraw_price, price_id)


@post("/{price_id:str}/end", status_code=200)
async def end_price(
    db: Db, price_id: FromPath[str], data: JSONBody[NewEnd | None] = None
) -> PriceWithWarnings:
    """End a tenant's own price, or move its end. The list price then applies, less the tenant's discount."""
    return await db.change_with_warnings(PriceWithWarnings, endings.end_price, price_id, data or NewEnd())


@delete("/{price_id:str}/end", status_code=200)
async def cancel_price_end(db: Db, price_id: FromPath[str]) -> Price:
    """Cancel an end that has not come yet."""
    return await db.change(endings.cancel_price_end, price_id)


router = Router(
    "/prices",
    route_handlers=[
        *(create_price, preview_price, import_price_list, list_prices),
        *(get_price, withdraw_price, end_price, cancel_price_end),
    ],
    tags=["Prices"],
)
