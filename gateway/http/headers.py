"""Reads a request's headers on the hot path, where Litestar's `request.headers` is too slow to build."""

from litestar.types import Scope

_BY_NAME = "headers_by_name"  # in a request's state


def headers_by_name(scope: Scope) -> dict[bytes, bytes]:
    """The first value of each header, by its lower-case name."""
    state = scope["state"]
    by_name: dict[bytes, bytes] | None = state.get(_BY_NAME)
    if by_name is None:
        by_name = state[_BY_NAME] = dict(list(scope["headers"])[::-1])
    return by_name


def header(scope: Scope, name: bytes) -> str | None:
    by_name: dict[bytes, bytes] = scope["state"].get(_BY_NAME) or headers_by_name(scope)
    return by_name[name].decode("latin-1") if name in by_name else None
