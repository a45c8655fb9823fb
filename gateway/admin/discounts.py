from litestar import Router, delete, get, post
from litestar.params import FromPath, JSONBody
from msgspec import UNSET

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.operations.pricing import give_discount
from saltgate.billing.prices import discounts, repository
from saltgate.billing.prices.schemas import Discount, NewDiscount, NewEnd
from saltgate.gateway.admin.scope import Db, TenantScope, Warnings
from saltgate.gateway.http.dependencies import InjectedPage


class DiscountWithWarnings(Discount, frozen=True):
    """A discount that was just given or ended."""

    warnings: Warnings = UNSET


@post()
async def create_discount(db: Db, data: JSONBody[NewDiscount]) -> DiscountWithWarnings:
    """Give a tenant a percentage off the list prices. It takes over from its last on the same models."""
    return await db.change_with_warnings(DiscountWithWarnings, give_discount, data)


@get()
async def list_discounts(db: Db, page: InjectedPage, tenant_scope: TenantScope) -> Page[Discount]:
    """Past, present and future discounts off the list prices."""
    return await db.read(repository.list_discounts, page, tenant_id=tenant_scope)


@get("/{discount_id:str}")
async def get_discount(db: Db, discount_id: FromPath[str]) -> Discount:
    return await db.read(repository.get_discount, discount_id)


@delete("/{discount_id:str}", status_code=200)
async def withdraw_discount(db: Db, discount_id: FromPath[str]) -> Discount:
    """Withdraw a discount that has not started yet."""
    return await db.change(discounts.withdraw_discount, discount_id)


@post("/{discount_id:str}/end", status_code=200)
async def end_discount(
    db: Db, discount_id: FromPath[str], data: JSONBody[NewEnd | None] = None
) -> DiscountWithWarnings:
    """End a discount, or move its end. An earlier one does not come back."""
    end = data or NewEnd()
    return await db.change_with_warnings(DiscountWithWarnings, discounts.end_discount, discount_id, end)


@delete("/{discount_id:str}/end", status_code=200)
async def cancel_discount_end(db: Db, discount_id: FromPath[str]) -> Discount:
    """Cancel an end that has not come yet."""
    return await db.change(discounts.cancel_discount_end, discount_id)


tenant_views = Router("/discounts", route_handlers=[list_discounts], tags=["Prices"])

router = Router(
    "/discounts",
    route_handlers=[
        *(create_discount, list_discounts, get_discount),
        *(withdraw_discount, end_discount, cancel_discount_end),
    ],
    tags=["Prices"],
)
