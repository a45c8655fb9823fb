"""Column types that behave the same on PostgreSQL and SQLite."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from sqlalchemy import JSON, Boolean, DateTime, Dialect, Integer, LargeBinary, Numeric, Text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import Column, MetaData, SchemaItem, Table
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeDecorator, TypeEngine

from saltgate.billing.core.amounts import Amount, encode_amount, restore_amount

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
    """An `Amount`: NUMERIC on PostgreSQL, and text on SQLite, which would make that a float."""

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


class SumAmounts(FunctionElement[Amount]):
    """The exact sum of a group's amounts. On SQLite it calls `sum_amounts`, with them all in one text."""

    type = AmountColumn()
    inherit_cache = True


@compiles(SumAmounts)
def _compile_sum_amounts(element: SumAmounts, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    return f"sum_amounts(group_concat({column}))" if compiler.dialect.name == "sqlite" else f"sum({column})"


def sum_amounts(joined: str | None) -> str | None:
    return joined and str(Amount.sum(Amount(one[0]) for one in re.finditer("[^,]+", joined)))


class ListHas(FunctionElement[bool]):
    """Whether a column's JSON list has a text."""

    type = Boolean()
    inherit_cache = True


@compiles(ListHas)
def _compile_list_has(element: ListHas, compiler: SQLCompiler, **options: Any) -> str:
    column, text = (compiler.process(clause, **options) for clause in element.clauses)
    items = "json_each" if compiler.dialect.name == "sqlite" else "json_array_elements_text"
    return f"(EXISTS (SELECT 1 FROM {items}({column}) WHERE value = {text}))"


class TimeColumn(TypeDecorator[datetime]):
    """An instant, in UTC. SQLite keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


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


class UnsetStructColumn(StructColumn[Any]):
    """A `StructColumn` for a field that may be `UNSET`, which is stored as NULL."""

    impl = JSON(none_as_null=True)  # type: ignore[assignment]
    cache_ok = True

    def process_bind_param(self, value: object, dialect: Dialect) -> object:
        return None if value is msgspec.UNSET else super().process_bind_param(value, dialect)

    def process_result_value(self, value: object, dialect: Dialect) -> object:
        return msgspec.UNSET if value is None else super().process_result_value(value, dialect)


_PLAIN_TYPES: dict[object, type[TypeEngine[Any]]] = {
    str: Text,
    int: Integer,
    bool: Boolean,
    bytes: LargeBinary,
    datetime: TimeColumn,
    Amount: AmountColumn,
}


def table_of(name: str, row: type[msgspec.Struct], *more: SchemaItem, noun: str = "") -> Table:
    """A table with a column for each field of `row`, whose `id` is the primary key.

    `more` has its indexes and further columns. A column there replaces the field's own. `noun` is what
    messages call a row.
    """
    given = {one.key for one in more if isinstance(one, Column)}
    columns = (_column(one.name, one.type) for one in msgspec.structs.fields(row) if one.name not in given)
    return Table(name, metadata, *columns, *more, info={"noun": noun})


def _column(name: str, annotation: Any) -> Column[Any]:
    choices = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if plain := _PLAIN_TYPES.get(str if get_origin(choices[0]) is Literal else choices[0]):
        return Column(name, plain, primary_key=name == "id", nullable=NoneType in choices)
    if msgspec.UnsetType in choices:
        return Column(name, UnsetStructColumn(choices[0]))
    return Column(name, StructColumn(annotation), nullable=False)  # `None` is JSON's null
