"""Turns views into routes. Sign-in, roles, scope and CSRF are checked here, before any page's own code."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from http import HTTPStatus
from importlib import import_module
from pkgutil import iter_modules
from typing import Any
from urllib.parse import parse_qsl

from litestar import Request, Response, route
from litestar.datastructures import UploadFile
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse

from saltgate.admin_ui import assets, pages
from saltgate.admin_ui.browser import Browser
from saltgate.admin_ui.interface import Gateway
from saltgate.admin_ui.pages import codes, playground, sign_in
from saltgate.admin_ui.paths import PREFIX
from saltgate.admin_ui.rendering import render
from saltgate.admin_ui.visit import Page, SignedIn, View, Visit
from saltgate.billing.accounts.brand import get_brand
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import ForbiddenError, InvalidInputError, NotFoundError
from saltgate.billing.core.store.installation import is_demo
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users.codes import must_enrol
from saltgate.billing.users.repository import find_session, get_user
from saltgate.billing.users.schemas import ROLE_NAMES, User
from saltgate.billing.users.sessions import note_use

_MODULES = [import_module(one.name) for one in iter_modules(pages.__path__, f"{pages.__name__}.")]
VIEWS = [one for module in _MODULES for one in vars(module).values() if isinstance(one, View)]

_PARAMETER = re.compile(r"\{\w+\}")
_AUDIENCES = {_PARAMETER.sub("{}", one.path): one.audience for one in VIEWS}
_MOST_BODY_BYTES = 4 * 1024 * 1024
_MOST_FIELDS = 200
_MOST_SESSIONS = 4096


class RecentSessions:
    """The last known user of each session, so that its next request does not queue with anonymous ones.

    It decides only whose share of the server a request takes. Access is always checked in the database.
    """

    def __init__(self) -> None:
        self._users: dict[str, User] = {}  # by secret, the latest last

    def user_of(self, secret: str) -> User | None:
        return self._users.get(secret)

    def note(self, secret: str, user: User | None) -> None:
        self._users.pop(secret, None)
        if user:
            self._users[secret] = user
        if len(self._users) > _MOST_SESSIONS:
            del self._users[next(iter(self._users))]


def route_handlers(
    gateway: Callable[[], Gateway], for_pages: Mapping[str, Any], for_chat: Mapping[str, Any]
) -> list[HTTPRouteHandler]:
    """The routes of all pages and assets. `for_pages` and `for_chat` go in their routes' `opt`."""
    recent = RecentSessions()
    handlers = (
        _handler(gateway, recent, one, {**for_pages, **(for_chat if one is playground.chat else {})})
        for one in VIEWS
    )
    return [assets.get_asset, *handlers]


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
        page = render("bare_error.html", status, context | ({"brand": visit.brand} if visit else {}))
    page.headers.update(headers)
    return page


def _handler(
    gateway: Callable[[], Gateway], recent: RecentSessions, view: View, opt: Mapping[str, Any]
) -> HTTPRouteHandler:
    async def answer(request: Request[Any, Any, Any]) -> ASGIResponse:
        request.state.visit = visit = await _begin(gateway(), recent, request, view)
        shown = _check_access(visit, view) or await view.show(visit, **request.path_params)
        return shown.to_asgi_response(None, request) if isinstance(shown, Response) else shown

    return route(
        view.path.replace("}", ":str}"),
        http_method=view.methods,
        opt=opt,
        request_class=Request,
        request_max_body_size=_MOST_BODY_BYTES,
    )(answer)


async def _begin(
    gateway: Gateway, recent: RecentSessions, request: Request[Any, Any, Any], view: View
) -> Visit:
    browser = Browser(request, gateway)
    await gateway.identify(request, remembered := recent.user_of(browser.secret) if view.audience else None)
    visit = await _visit(gateway, request, browser)
    recent.note(browser.secret, visit.user if visit.signed_in else None)
    if visit.signed_in and view.audience and not remembered:
        await gateway.identify(request, visit.user)
    if visit.signed_in:
        await note_use(gateway.database, visit.signed_in.session)
    if request.method != "POST" or (view.audience and not visit.signed_in):
        return visit
    posted = await _posted(request)
    is_stale = not browser.has_token(request.headers.get("x-csrf-token") or str(posted.get("csrf", "")))
    if is_stale and view is sign_in.sign_out and browser.was_on_our_page:
        is_stale = False  # a tab from before a new sign-in must not leave the user signed in
    # A form of ours from before a new sign-in is shown again, and nothing is done.
    if is_stale and not (browser.may_have_shown_the_form and "GET" in view.methods):
        raise ForbiddenError("This form is out of date, or came from another site. Open it again.")
    # Looked up again, since the session may have ended while the body was on its way.
    return replace(await _visit(gateway, request, browser), posted=posted, is_stale=is_stale)


async def _visit(gateway: Gateway, request: Request[Any, Any, Any], browser: Browser) -> Visit:
    async with gateway.database.snapshot() as tx:
        signed_in, zone = await _signed_in(tx, browser), (await get_settings(tx)).zone
        installation = zone, await is_demo(tx), await get_brand(tx)
        return Visit(gateway, request, browser, _AUDIENCES, signed_in, None, False, *installation)


async def _signed_in(tx: Transaction, browser: Browser) -> SignedIn | None:
    if (session := await find_session(tx, browser.secret)) is None:
        return None
    user = await get_user(tx, session.user_id)
    tenant = await get_tenant(tx, user.tenant_id) if user.tenant_id else None
    return SignedIn(user, session, tenant, await must_enrol(tx, user))


def _check_access(visit: Visit, view: View) -> Page | None:
    if view.audience is None:
        return None
    if visit.signed_in is None:
        if not expects_page(visit.request):
            raise ForbiddenError("You are signed out. Reload the page to sign in.")
        if visit.request.method == "POST" and "GET" in view.methods:
            raise ForbiddenError(
                "You are signed out. To keep what you typed, sign in in a new tab and reload this one."
            )
        wanted = visit.url(visit.path, **visit.query)
        return visit.go("/sign-in", next="GET" in view.methods and wanted != PREFIX and wanted)
    if visit.signed_in.must_enrol and view not in (codes.enrol, sign_in.sign_out):
        if visit.request.method == "POST":
            raise ForbiddenError("An owner requires one-time codes. Set them up under Your account first.")
        return visit.go(codes.enrol.path)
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
    await request.body()
    return {}
