"""What is copied. These structs are part of the backup's format."""

from datetime import datetime

from msgspec import Struct


class Manifest(Struct, frozen=True):
    """`revision` is the schema's, and `columns` has the names in each table's rows, in order."""

    revision: str
    taken_at: datetime
    columns: dict[str, list[str]]


class Rows(Struct, frozen=True):
    """Some of one table's, as a MessagePack array of arrays. A table comes after those that it refers to.

    Amounts are decimal text, JSON is its text, and times are timestamps, whichever database they came from.
    """

    table: str
    packed: bytes
