"""The public price list and the logo. They have no session, and a flood of them is answered from memory."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypeVar

from litestar import Request, Response, get
from litestar.handlers import HTTPRouteHandler

from saltgate.admin_ui.formats import ttl_columns
from saltgate.admin_ui.interface import Gateway
from saltgate.admin_ui.rendering import render
from saltgate.billing.accounts.brand import get_brand, get_logo
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import prices_for
from saltgate.billing.sign_up.settings import get_sign_up_settings, plans_on_offer

T = TypeVar("T")

_FRESH_SECONDS = 1
_NEW_LOGO_SECONDS = 0.05  # for a version that this worker has not seen, which anybody can ask for


class _Recent(Generic[T]):
    """A value that is read again, by one request at a time, once it is too old."""

    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read, self._read_at, self._lock = read, -math.inf, asyncio.Lock()
        self._value: T

    async def get(self, seconds: float = _FRESH_SECONDS) -> T:
        oldest = time.monotonic() - seconds
        async with self._lock:
            if self._read_at < oldest:
                began = time.monotonic()
                self._value, self._read_at = await self._read(), began
            return self._value


def route_handlers(gateway: Callable[[], Gateway], opt: Mapping[str, Any]) -> list[HTTPRouteHandler]:
    price_list, logo = _Recent(lambda: _price_list(gateway())), _Recent(lambda: _logo(gateway()))

    @get("/price-list", opt=opt)
    async def show_price_list() -> Response[bytes]:
        if (page := await price_list.get()) is None:
            raise NotFoundError("There is no such page.")
        headers = {**page.headers, "cache-control": "public, max-age=10"}
        return Response(page.content, headers=headers, media_type="text/html")

    @get("/logo.png", opt=opt)
    async def show_logo(request: Request[Any, Any, Any]) -> Response[bytes]:
        wanted, (version, image) = request.query_params.get("v"), await logo.get()
        if wanted != version:
            version, image = await logo.get(_NEW_LOGO_SECONDS)
        if image is None:
            raise NotFoundError("There is no logo.")
        headers = {
            "cache-control": "public, max-age=31536000, immutable" if wanted == version else "no-store",
            "content-security-policy": "default-src 'none'",
            "x-content-type-options": "nosniff",
        }
        return Response(image, headers=headers, media_type="image/png")

    return [show_price_list, show_logo]


async def _logo(gateway: Gateway) -> tuple[str | None, bytes | None]:
    async with gateway.database.snapshot() as tx:
        return (await get_brand(tx)).logo_version, await get_logo(tx)


async def _price_list(gateway: Gateway) -> Response[bytes] | None:
    """The list prices in force of served models, but for those that no plan on offer allows."""
    takes_sign_ups = gateway.sign_up.is_on
    async with gateway.database.snapshot() as tx:
        if not (brand := await get_brand(tx)).shows_prices(takes_sign_ups=takes_sign_ups):
            return None
        settings, listed = await get_sign_up_settings(tx), await prices_for(tx, None)
        plans = await plans_on_offer(tx, settings) if takes_sign_ups else []
        zone = (await get_settings(tx)).zone
    has_plans = takes_sign_ups and settings.plan_ids
    book, offers = PriceBook(listed), gateway.offers
    models = [one for one in offers if not has_plans or any(plan.limits.allows(one) for plan in plans)]
    currencies = [settings.currency] if takes_sign_ups else sorted({price.currency for price in listed})
    prices = [
        offers[model].part_of(price)
        for model in sorted(models, key=str.casefold)
        for currency in currencies
        if (price := book.paid(model, currency, None, tx.now))
    ]
    context = {
        "brand": brand,
        "prices": prices,
        "write_headings": [f"#Cache write, {name}" for name in ttl_columns(prices).values()],
        "zone": zone,
        "kinds": gateway.kinds,
        "plans": plans,
        "settings": settings if takes_sign_ups else None,
    }
    return render("price_list.html", 200, context)
