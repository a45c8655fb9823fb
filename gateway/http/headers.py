from litestar.types import Scope


def header(scope: Scope, name: bytes) -> str | None:
    """For the hot path, where building `request.headers` costs more than all the look-ups."""
    for found, value in scope["headers"]:
        if found == name:
            return value.decode("latin-1")
    return None
