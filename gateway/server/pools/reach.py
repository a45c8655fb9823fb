"""Ray tries an address for minutes before it gives up, so it is tried here first."""

import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

import click

from engine.messages import Endpoint

_CONNECT_SECONDS = 5


def head_of(address: str) -> Endpoint:
    """Raises unless this installation could use the address."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port and parts.scheme in ("", "ray") and parts.path == "" and not parts.username):
        raise click.UsageError(
            f"--ray-address must be HOST:PORT of the head, or ray://HOST:10001, not {address!r}"
        )
    if not find_spec("ray"):
        raise click.ClickException("--ray-address needs Ray: install Saltgate with its extra, as '.[ray]'")
    return Endpoint(host, port)


def check_reach(address: str) -> None:
    try:
        socket.create_connection(head_of(address), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise click.ClickException(
            f"cannot reach Ray at {address}: {error}; start its head, or correct --ray-address"
        ) from error
