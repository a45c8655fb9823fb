"""Column types that behave the same on PostgreSQL and SQLite."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from sqlalchemy import JSON, DateTime, Dialect, MetaData, Numeric, Text, TypeDecorator
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from billing.amounts import Amount, encode_amount, restore_amount

T = TypeVar("T")

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)


class AmountColumn(TypeDecorator[Amount]):
    """NUMERIC on PostgreSQL. SQLite would make that a float, so there it is text."""

    impl = Text
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return dialect.type_descriptor(Text() if dialect.name == "sqlite" else Numeric())

    def process_bind_param(self, value: Amount | None, dialect: Dialect) -> Decimal | str | None:
        if value is None:
            return None
        return str(value) if dialect.name == "sqlite" else Decimal(str(value))

    def process_result_value(self, value: Decimal | str | None, dialect: Dialect) -> Amount | None:
        return None if value is None else Amount(value)


class AddAmounts(FunctionElement[Amount]):
    """The exact sum of two amounts. On SQLite it calls `add_amounts`, which each connection is given."""

    type = AmountColumn()
    inherit_cache = True


@compiles(AddAmounts)
def _compile_add_amounts(element: AddAmounts, compiler: SQLCompiler, **options: Any) -> str:
    left, right = (compiler.process(clause, **options) for clause in element.clauses)
    return f"add_amounts({left}, {right})" if compiler.dialect.name == "sqlite" else f"({left} + {right})"


def add_amounts(left: str, right: str) -> str:
    return str(Amount(left) + Amount(right))


class TimeColumn(TypeDecorator[datetime]):
    """An instant, in UTC. SQLite keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value if value is None or value.tzinfo else value.replace(tzinfo=UTC)


class StructColumn(TypeDecorator[T]):
    """A struct that is only ever read whole, as JSON."""

    impl = JSON
    cache_ok = True

    def __init__(self, struct: type[T]) -> None:
        super().__init__()
        self.struct = struct

    def process_bind_param(self, value: T | None, dialect: Dialect) -> object:
        return msgspec.to_builtins(value, enc_hook=encode_amount)

    def process_result_value(self, value: object, dialect: Dialect) -> T:
        return msgspec.convert(value, self.struct, dec_hook=restore_amount, str_keys=True)
