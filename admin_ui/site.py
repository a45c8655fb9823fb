"""Turns views into routes. Sign-in, roles, scope and CSRF are checked here, before any page's own code."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from litestar import Request, Response, route
from litestar.datastructures import UploadFile
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse

from admin_ui import assets
from admin_ui.access import ROLE_NAMES
from admin_ui.browser import Browser
from admin_ui.interface import Gateway
from admin_ui.pages import (
    account,
    audit,
    balance,
    cache,
    health,
    invoice_actions,
    invoices,
    keys,
    overview,
    plans,
    playground,
    price_changes,
    prices,
    requests,
    settings,
    sign_in,
    snippets,
    tenants,
    usage,
    users,
)
from admin_ui.paths import PREFIX
from admin_ui.rendering import render
from admin_ui.views import View
from admin_ui.visit import Page, SignedIn, Visit
from billing.accounts.repository import get_tenant
from billing.errors import ForbiddenError, InvalidInputError, NotFoundError
from billing.settings.service import get_settings
from billing.store.installation import is_demo
from billing.store.transaction import Transaction
from billing.users.repository import find_session, get_user

_MODULES = (
    *(account, audit, balance, cache, health, invoice_actions, invoices, keys, overview, plans, playground),
    *(price_changes, prices, requests, settings, sign_in, snippets, tenants, usage, users),
)
VIEWS = [one for module in _MODULES for one in vars(module).values() if isinstance(one, View)]

_PARAMETER = re.compile(r"\{\w+\}")
_AUDIENCES = {_PARAMETER.sub("{}", one.path): one.audience for one in VIEWS}
_MOST_BODY_BYTES = 4 * 1024 * 1024
_MOST_FIELDS = 200


def route_handlers(
    gateway: Gateway, for_pages: Mapping[str, Any], for_chat: Mapping[str, Any]
) -> list[HTTPRouteHandler]:
    """`for_pages` and `for_chat` go in their routes' `opt`."""
    pages = (
        _handler(gateway, one, {**for_pages, **(for_chat if one is playground.chat else {})}) for one in VIEWS
    )
    return [assets.get_asset, *pages]


def expects_page(request: Request[Any, Any, Any]) -> bool:
    path = request.scope["path"]
    return f"{path}/".startswith(f"{PREFIX}/") and not path.endswith("/chat")


def error_page(
    request: Request[Any, Any, Any], status: int, message: str, headers: Mapping[str, str]
) -> Page:
    context = {"title": HTTPStatus(status).phrase.capitalize(), "status": status, "message": message}
    if (visit := request.scope.get("state", {}).get("visit")) and visit.signed_in:
        page: Page = visit.show("error.html", status, **context)
    else:
        page = render("bare_error.html", status, context)
    page.headers.update(headers)
    return page


def _handler(gateway: Gateway, view: View, opt: Mapping[str, Any]) -> HTTPRouteHandler:
    async def answer(request: Request[Any, Any, Any]) -> ASGIResponse:
        request.state.visit = visit = await _begin(gateway, request, view)
        shown = _turn_away(visit, view) or await view.show(visit, **request.path_params)
        return shown.to_asgi_response(None, request) if isinstance(shown, Response) else shown

    return route(
        view.path.replace("}", ":str}"),
        http_method=view.methods,
        opt=opt,
        request_class=Request,
        request_max_body_size=_MOST_BODY_BYTES,
    )(answer)


async def _begin(gateway: Gateway, request: Request[Any, Any, Any], view: View) -> Visit:
    browser, posted, is_stale = Browser(request, gateway.installation_id), None, False
    if request.method == "POST":
        posted = await _posted(request)
        is_stale = not browser.has_token(request.headers.get("x-csrf-token") or str(posted.get("csrf", "")))
        # A form of ours from before a new sign-in is shown again, and nothing is done.
        if is_stale and not (browser.may_have_shown_the_form and "GET" in view.methods):
            raise ForbiddenError("This form is out of date, or came from another site. Open it again.")
    async with gateway.database.snapshot() as tx:
        signed_in, zone = await _signed_in(tx, browser), (await get_settings(tx)).zone
        return Visit(
            gateway, request, browser, _AUDIENCES, signed_in, posted, is_stale, zone, await is_demo(tx)
        )


async def _signed_in(tx: Transaction, browser: Browser) -> SignedIn | None:
    if (session := await find_session(tx, browser.secret)) is None:
        return None
    user = await get_user(tx, session.user_id)
    return SignedIn(user, session, await get_tenant(tx, user.tenant_id) if user.tenant_id else None)


def _turn_away(visit: Visit, view: View) -> Page | None:
    if view.audience is None:
        return None
    if visit.signed_in is None:
        if not expects_page(visit.request):
            raise ForbiddenError("You are signed out. Reload the page to sign in.")
        if visit.posted is not None and "GET" in view.methods:
            raise ForbiddenError(
                "You are signed out. To keep what you typed, sign in in a new tab and reload this one."
            )
        wanted = visit.url(visit.path, **visit.query) if "GET" in view.methods and visit.path != "/" else None
        return visit.go("/sign-in", next=wanted)
    if not view.audience.includes(visit.user):
        is_for_operators = visit.own_tenant_id and not view.audience.tenants
        who = "A tenant's user" if is_for_operators else f"The role {ROLE_NAMES[visit.user.role]}"
        raise ForbiddenError(f"{who} may not open this page.")
    asked_for = {visit.request.path_params.get("tenant_id"), visit.query.get("tenant_id")}
    if visit.own_tenant_id and asked_for - {None, "", visit.own_tenant_id}:
        raise NotFoundError("There is no such tenant.")
    return None


async def _posted(request: Request[Any, Any, Any]) -> dict[str, str | bytes]:
    try:
        if request.content_type[0] == "multipart/form-data":
            parts = (await request.form()).items()
            return {
                name: await one.read() if isinstance(one, UploadFile) else one or "" for name, one in parts
            }
        if request.content_type[0] == "application/x-www-form-urlencoded":
            body = (await request.body()).decode()
            return dict(parse_qsl(body, keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS))
    except ValueError:
        raise InvalidInputError("The form could not be read.") from None
    return {}
