"""Pools of replicas on Ray."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, keys, required

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    text, json = sa.Text(), sa.JSON()
    op.create_table("pools", *required(id=text, settings=json, counts=json), *keys("pools"))
    op.create_table(
        "replicas",
        *required(id=text, model=text, number=sa.Integer(), role=text, state=text, status=json),
        sa.Column("stopping_since", TIME),
        *required(created_at=TIME, settings=json, info=json),
        *keys("replicas", model="pools"),
        sa.UniqueConstraint("model", "number", name="uq_replicas_model_number"),
    )
