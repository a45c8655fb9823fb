from sqlalchemy import Column, Table, Text

from billing.store.columns import metadata

# Those of the server that started last. Requests are resolved from each server's own settings.
model_aliases = Table(
    "model_aliases",
    metadata,
    Column("alias", Text, primary_key=True),
    Column("model", Text, nullable=False),
)
