"""What Litestar injects into handlers: the worker's services, and the page that a query asks for."""

from collections.abc import Callable
from typing import Annotated

from litestar.di import NamedDependency, Provide
from litestar.params import FromQuery, QueryParameter, SkipValidation

from saltgate.billing.core.store.transaction import MAX_PAGE_SIZE, PageRequest
from saltgate.gateway.services import Services

InjectedServices = NamedDependency[SkipValidation[Services]]
InjectedPage = NamedDependency[SkipValidation[PageRequest]]


def dependencies(services: Callable[[], Services]) -> dict[str, Provide]:
    return {
        "services": Provide(services, sync_to_thread=False),
        "page": Provide(_page, sync_to_thread=False),
    }


def _page(
    limit: Annotated[int, QueryParameter(ge=1, le=MAX_PAGE_SIZE)] = 100, cursor: FromQuery[str | None] = None
) -> PageRequest:
    return PageRequest(limit, cursor)
