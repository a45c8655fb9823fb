"""Shorthands for revisions. What they build for an existing revision must never change."""

from typing import Any

import sqlalchemy as sa
from alembic import op

AMOUNT = sa.Numeric().with_variant(sa.Text(), "sqlite")
TIME = sa.DateTime(timezone=True)


def required(**types: sa.types.TypeEngine[Any]) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name, column_type in types.items()]


def keys(table: str, primary: tuple[str, ...] = ("id",), /, **references: str) -> list[sa.Constraint]:
    foreign = [
        sa.ForeignKeyConstraint([column], [f"{target}.id"], name=f"fk_{table}_{column}")
        for column, target in references.items()
    ]
    return [sa.PrimaryKeyConstraint(*primary, name=f"pk_{table}"), *foreign]


def index(table: str, *columns: str) -> None:
    op.create_index("_".join(("ix", table, *columns)), table, columns)


def make_append_only(table: str, noun: str) -> None:
    name, message = noun.replace(" ", "_"), f"the {noun} is append-only"
    if op.get_bind().dialect.name == "sqlite":
        for action in ("update", "delete"):
            op.execute(
                f"CREATE TRIGGER {name}_refuses_{action} BEFORE {action} ON {table} "
                f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
            )
    else:
        op.execute(
            f"CREATE FUNCTION refuse_{name}_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            f"RAISE '{message}' USING ERRCODE = 'integrity_constraint_violation'; END $$"
        )
        op.execute(
            f"CREATE TRIGGER {name}_refuses_change BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
            f"EXECUTE FUNCTION refuse_{name}_change()"
        )
