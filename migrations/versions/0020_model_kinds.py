"""Each model's kind. A server notes it when it next serves the model."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import keys, required

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    text = sa.Text()
    op.create_table(
        "model_kinds", *required(model=text), sa.Column("kind", text), *keys("model_kinds", ("model",))
    )
