"""The data set's two Parquet files: the main one with counts, and the mapping to models."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from opgauge.cases.rows import Row
from opgauge.model.errors import CaseFileError

_FIELDS = {
    "op_name": "op",
    "operator_name": "op",
    "args": "args",
    "used_in_model": "model",
    "count": "count",
    "is_synthetic": "synthetic",
}


def read_parquet(path: Path) -> Iterator[Row]:
    # pyarrow takes longer to import than most case files take to read.
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            fields = {name: field for name in names if (field := _field(name))}
            if not {"op", "args"} <= set(fields.values()):
                raise CaseFileError(f"needs the columns `op_name` (or `operator name`) and `args`; it has {names}")
            table = file.read(columns=list(fields)).rename_columns(list(fields.values()))
    except pyarrow.ArrowException as error:
        raise CaseFileError(f"not a readable Parquet file: {error}") from None
    for number, record in enumerate(table.to_pylist(), 1):
        place = f"row {number}"
        given = {field: value for field, value in record.items() if value is not None}
        if not given:
            continue
        try:
            row = msgspec.convert({"place": place, **given}, Row, strict=False)
        except msgspec.ValidationError as error:
            raise CaseFileError(str(error), place=place) from None
        if row.count is not None and row.count < 0:
            raise CaseFileError(f"a count cannot be {row.count}", place=place)
        yield row


def _field(column: str) -> str | None:
    return _FIELDS.get(column.strip().lower().replace(" ", "_"))
