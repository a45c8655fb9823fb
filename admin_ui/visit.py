"""A page, and one request for it: who asks, what they may see, and the ways to answer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qsl, urlencode
from zoneinfo import ZoneInfo

from litestar import Request, Response
from litestar.response.base import ASGIResponse

from saltgate.admin_ui.access import Audience
from saltgate.admin_ui.browser import Browser
from saltgate.admin_ui.forms.form import Confirmation, Form
from saltgate.admin_ui.interface import Gateway
from saltgate.admin_ui.paths import PREFIX
from saltgate.admin_ui.rendering import render
from saltgate.billing.accounts.brand import Brand
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    PaymentsError,
    TooManyAttemptsError,
)
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.users.schemas import Session, User

T = TypeVar("T")
Page = Response[bytes]

_PAGE_SIZE = 50
_STATUSES = {
    InvalidInputError: 400,
    NotFoundError: 400,
    ForbiddenError: 403,
    ConflictError: 409,
    TooManyAttemptsError: 429,
    PaymentsError: 503,
}
Method = Literal["GET", "POST"]
Answer = Response[Any] | ASGIResponse
Show = Callable[..., Awaitable[Answer]]


@dataclass(frozen=True)
class SignedIn:
    """A signed-in user. `tenant` is the one whose portal it is, or `None` in the operator's console.

    One who `must_enrol` for one-time codes can do nothing else.
    """

    user: User
    session: Session
    tenant: Tenant | None
    must_enrol: bool


@dataclass(frozen=True)
class Visit:
    """A request for a page. Paths lack the console's prefix. `audiences` are by path, with `{}` for an id.

    What was `posted` `is_stale` if it lacks the CSRF token. So a page with a form acts only in `submit`.
    """

    gateway: Gateway
    request: Request[Any, Any, Any]
    browser: Browser
    audiences: Mapping[str, Audience | None]
    signed_in: SignedIn | None
    posted: Mapping[str, str | bytes] | None
    is_stale: bool
    zone: ZoneInfo
    is_demo: bool
    brand: Brand

    @property
    def user(self) -> User:
        assert self.signed_in
        return self.signed_in.user

    @property
    def own_tenant_id(self) -> str | None:
        """The tenant of a portal's user. All that the user reads or changes is looked up within it."""
        return self.user.tenant_id

    @property
    def tenant_filter(self) -> str | None:
        return self.own_tenant_id or self.query.get("tenant_id") or None

    @property
    def path(self) -> str:
        return self.request.scope["path"].removeprefix(PREFIX).rstrip("/") or "/"

    @property
    def query(self) -> dict[str, str]:
        return {name: self.request.query_params[name] for name in self.request.query_params}

    @property
    def page_request(self) -> PageRequest:
        return PageRequest(_PAGE_SIZE, self.query.get("cursor") or None)

    def chosen(self, name: str, choices: Sequence[str]) -> str | None:
        if (value := self.query.get(name) or None) not in (None, *choices):
            raise InvalidInputError(f"'{name}' takes {', '.join(choices)}; not {value!r}.")
        return value

    def was_pressed(self, button: str) -> bool:
        return button in (self.posted or {})

    def section_of(self, path: str) -> str:
        """The part of the menu that a path belongs to. In the portal, each tab of the tenant is one."""
        first, *rest = path.removeprefix("/").split("/")
        return rest[:2][-1] if first == "tenants" and self.own_tenant_id else first

    def models_for(self, tenant: Tenant) -> list[str]:
        return list(filter(tenant.with_limits_in_force().limits.allows, self.gateway.models))

    async def tenant(self, tenant_id: str) -> Tenant:
        async with self.read() as tx:
            return await get_tenant(tx, tenant_id)

    def may_open(self, path: str) -> bool:
        parts = path.partition("?")[0].split("/")
        audience = self.audiences["/".join("{}" if is_id(part) else part for part in parts)]
        return audience is None or audience.includes(self.user)

    def url(self, path: str, /, **query: object) -> str:
        given = {name: value for name, value in query.items() if value}
        return f"{PREFIX}{path.rstrip('/')}{'?' if given else ''}{urlencode(given)}"

    def here(self, /, **changes: object) -> str:
        """This page's URL with other filters, from its first rows."""
        return self.url(self.path, **self.query | {"cursor": None} | changes)

    @property
    def came_from(self) -> str:
        """The page that led here. A form that is shown again carries it along."""
        carried = (self.posted or {}).get("came_from")
        return carried if isinstance(carried, str) else self.browser.last_page

    def way_back(self, path: str) -> str:
        """The URL of a page, with the filters that it had if the user came from there."""
        last_path, _, query = self.came_from.partition("?")
        is_same_page = query and last_path == path.partition("?")[0]
        return self.url(last_path, **dict(parse_qsl(query))) if is_same_page else self.url(path)

    def read(self) -> AbstractAsyncContextManager[Transaction]:
        return self.gateway.database.snapshot()

    def change(self) -> AbstractAsyncContextManager[Transaction]:
        return self.gateway.change(self.user.actor)

    def show(self, template: str, status_code: int = 200, /, **context: object) -> Page:
        shared = {"visit": self, "zone": self.zone, "now": self.gateway.database.clock()}
        if not self.signed_in or self.own_tenant_id:  # the operator's own console keeps Saltgate's
            shared["brand"] = self.brand
        page = render(template, status_code, shared | {"notice": self.browser.take_notice()} | context)
        page.cookies = self.browser.cookies
        return page

    def go(self, path: str, notice: str = "", /, **query: object) -> Page:
        if notice:
            self.browser.leave_notice(notice)
        location = self.url(path, **query) if query or self.posted is None else self.way_back(path)
        headers = {"location": location, "cache-control": "no-store"}
        return Response(
            b"", status_code=303, headers=headers, cookies=self.browser.cookies, media_type="text/html"
        )

    async def submit(
        self, form: Form, act: Callable[[], Awaitable[Page]], template: str = "form.html", **context: object
    ) -> Page:
        """Shows the form until it is sent without a mistake, and `act` takes it."""
        if self.posted is None:
            return self.show(template, form=form, **context)
        try:
            is_readable = form.read(self.posted)
            if self.is_stale:
                message = "This form was out of date, so nothing was done. Check it, and send it again."
                raise ForbiddenError(message)
            if is_readable:
                return await act()
            status = 400
        except tuple(_STATUSES) as error:
            form.add_error(error)
            status = _STATUSES[type(error)]
        return self.show(template, status, form=form, **context)

    async def save(
        self,
        form: Form,
        work: Callable[[Transaction], Awaitable[T]],
        done: str | Callable[[T], Page | str],
        *,
        confirm: Callable[[T], str] | None = None,
        check: Callable[[], Awaitable[None]] | None = None,
        template: str = "form.html",
    ) -> Page:
        """Show a form that makes one change. `done` is or gives a notice for the page that it goes back to.

        `confirm` says what the change will do, from its result. If it says anything, or the change raises
        warnings, it is rolled back until the user has confirmed just that outcome. `check` runs first, and
        outside the transaction, so it may wait for another server.
        """

        async def act() -> Page:
            if check:
                await check()
            with suppress(_UnconfirmedError):
                async with self.change() as tx:
                    result = await work(tx)
                    warnings = list(dict.fromkeys(one.message for one in tx.warnings))
                    outcome = confirm(result) if confirm else ""
                    if outcome or warnings:
                        form.confirmation = Confirmation(outcome, warnings)
                        if form.confirmation_token != (self.posted or {}).get("confirmed"):
                            raise _UnconfirmedError
                answer = done if isinstance(done, str) else done(result)
                return self.go(form.back, answer) if isinstance(answer, str) else answer
            return self.show(template, form=form)

        return await self.submit(form, act, template)


class _UnconfirmedError(Exception):
    """Rolls back a change that the user has yet to confirm."""


@dataclass(frozen=True)
class View:
    """A page. `show` takes the visit and the path's parameters. With no `audience`, it needs no sign-in."""

    path: str
    audience: Audience | None
    methods: tuple[Method, ...]
    show: Show


def view(path: str, audience: Audience | None, *methods: Method) -> Callable[[Show], View]:
    return lambda show: View(path, audience, methods or ("GET",), show)


def form_view(path: str, audience: Audience | None) -> Callable[[Show], View]:
    return view(path, audience, "GET", "POST")
