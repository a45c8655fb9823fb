from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from litestar import Response
from litestar.response.base import ASGIResponse

from admin_ui.access import Audience

Method = Literal["GET", "POST"]
Answer = Response[Any] | ASGIResponse
Show = Callable[..., Awaitable[Answer]]


@dataclass(frozen=True)
class View:
    """`show` takes the visit, and each of the path's parameters. With no `audience`, it needs no sign-in."""

    path: str
    audience: Audience | None
    methods: tuple[Method, ...]
    show: Show


def view(path: str, audience: Audience | None, *methods: Method) -> Callable[[Show], View]:
    return lambda show: View(path, audience, methods or ("GET",), show)


def form_view(path: str, audience: Audience | None) -> Callable[[Show], View]:
    return view(path, audience, "GET", "POST")
