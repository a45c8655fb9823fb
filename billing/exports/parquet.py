import io
from collections.abc import Mapping

import pyarrow
import pyarrow.parquet

from saltgate.billing.core.errors import ConflictError
from saltgate.billing.exports.schemas import ColumnKind, Columns, Rows

_ROWS_IN_A_GROUP = 30_000  # each group is held in memory whole, and each adds to the footer, which is too
_TYPES: Mapping[ColumnKind, pyarrow.DataType] = {
    "code": pyarrow.string(),
    "text": pyarrow.string(),
    "count": pyarrow.int64(),
    "amount": pyarrow.decimal128(38, 24),  # a price has up to 18 decimals, and is for a million
    "time": pyarrow.timestamp("us", "UTC"),
    "flag": pyarrow.bool_(),
}

pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # its own keeps what it has freed


class ParquetWriter:
    def __init__(self, columns: Columns) -> None:
        self._kinds = list(columns.values())
        self._schema = pyarrow.schema([(name, _TYPES[kind]) for name, kind in columns.items()])
        self._sink = io.BytesIO()
        self._file = pyarrow.parquet.ParquetWriter(self._sink, self._schema, compression="zstd")
        self._group: list[pyarrow.RecordBatch] = []

    def write(self, rows: Rows) -> bytes:
        columns = [
            [None if one is None else one.decimal for one in values] if kind == "amount" else values
            for kind, values in zip(self._kinds, zip(*rows, strict=True), strict=True)
        ]
        try:
            self._group.append(pyarrow.record_batch(columns, schema=self._schema))
        except pyarrow.ArrowInvalid as error:
            raise ConflictError("An amount is too large for Parquet's decimals; export CSV.") from error
        if sum(map(len, self._group)) >= _ROWS_IN_A_GROUP:
            self._end_group()
        return self._take_written()

    def finish(self) -> bytes:
        if self._group:
            self._end_group()
        self._file.close()
        return self._take_written()

    def _take_written(self) -> bytes:
        written = self._sink.getvalue()
        self._sink.seek(0)  # pyarrow counts its position itself
        self._sink.truncate()
        return written

    def _end_group(self) -> None:
        self._file.write_table(pyarrow.Table.from_batches(self._group))
        self._group = []
