"""What every new server would do alike, done once in the fork server. Others do all of it themselves."""

import secrets
import sqlite3
from contextlib import closing

from sqlalchemy import create_engine

from saltgate import migrations
from saltgate.admin_ui import assets, rendering
from saltgate.billing.core.store.database import Database
from saltgate.gateway import app, store
from saltgate.gateway.server import serve


def work_ahead():
    _build_routes()
    _compile_pages()
    _make_tables()


def _build_routes():
    built = app.app_with_routes()
    app.app_with_routes = lambda: built


def _compile_pages():
    for name in rendering._templates.list_templates():
        rendering._templates.get_template(name)
    assets.map_style_ids()
    assets.asset_url("plotly.min.js")


def _make_tables():
    """An empty SQLite file then gets a copy of them, with a secret of its own, as a server starts on it."""
    with create_engine("sqlite://").connect() as connection:
        with connection.begin():
            migrations._run_alembic(connection, "head")
        migrated = connection.connection.driver_connection.serialize()

    def migrate(url):
        if (file := Database(url).file) and file.is_file() and not file.stat().st_size:
            with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
                copy.deserialize(migrated)
                copy.execute("UPDATE installation SET salt_secret = ?", [secrets.token_bytes(32)])
                file.write_bytes(copy.serialize())
        store.migrate(url)

    serve.migrate = migrate
