"""Reads a request's headers on the hot path, where Litestar's `request.headers` is too slow to build."""

from litestar.types import Scope

_BY_NAME = "headers_by_name"  # in a request's state


def header(scope: Scope, name: bytes) -> str | None:
    """The first value of the header with this lower-case name."""
    if (by_name := scope["state"].get(_BY_NAME)) is None:
        by_name = scope["state"][_BY_NAME] = dict(list(scope["headers"])[::-1])
    return by_name[name].decode("latin-1") if name in by_name else None
