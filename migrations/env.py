"""Alembic runs this file inside the transaction that `migrations.upgrade` opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
