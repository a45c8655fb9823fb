"""Checks `--ray-address`, since Ray would try a wrong one for minutes before it gives up."""

import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

import click

from saltgate.engine.messages import Endpoint

_CONNECT_SECONDS = 5


def head_of(address: str) -> Endpoint:
    """The head's host and port. Raises if the address is malformed, or Ray is not installed."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port and parts.scheme in ("", "ray") and parts.path == "" and not parts.username):
        message = f"--ray-address must be HOST:PORT of the head, or ray://HOST:10001, not {address!r}"
        raise click.UsageError(message)
    if not find_spec("ray"):
        raise click.ClickException("--ray-address needs Ray: install Saltgate with its extra, as '.[ray]'")
    return Endpoint(host, port)


def check_reach(address: str) -> None:
    try:
        socket.create_connection(head_of(address), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        message = f"cannot reach Ray at {address}: {error}; start its head, or correct --ray-address"
        raise click.ClickException(message) from error
