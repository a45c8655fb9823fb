"""The embedded database: an SQLite file in the data folder."""

from pathlib import Path
from urllib.parse import quote

import click

from saltgate.billing.core.errors import StoreError


def embedded_url(data_dir: Path) -> str:
    """The URL of the SQLite file in the data folder, which need not exist."""
    return "sqlite:///" + quote(str(_embedded_file(data_dir)), safe=" +/")


def embedded_database_url(data_dir: Path, *, announce: bool = True) -> str:
    """The URL of the SQLite file in the data folder. Both are made if they are missing."""
    file = _embedded_file(data_dir)
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not file.exists():
            file.touch(mode=0o600)  # it holds the secret behind the cache salts
            if announce:  # because it is also what a mistyped or forgotten --data-dir leads to
                click.echo(f"Starting a new database at {file}", err=True)
    except OSError as error:
        raise StoreError(f"cannot use the data folder {data_dir}: {error}") from error
    return embedded_url(data_dir)


def _embedded_file(data_dir: Path) -> Path:
    try:
        return data_dir.expanduser().resolve() / "saltgate.db"
    except (OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"cannot use the data folder {data_dir}: {error}") from error
