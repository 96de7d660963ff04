"""This module reads case tables in Parquet, such as the data set's main file and its mapping to models."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.readers.columns import fields_of, is_header, rows_of
from opgauge.cases.readers.parquet_limits import check_unpacked_size
from opgauge.records.errors import CaseFileError

BATCH_ROWS = 4096


def read_parquet(path: Path, *, only_where: str | None = None) -> Iterator[Row]:
    """With `only_where`, gives only the rows in which that column is true."""
    # pyarrow takes longer to import than most case files take to read.
    import pyarrow
    import pyarrow.parquet

    try:
        # pyarrow itself cannot open a path that is not UTF-8.
        with path.open("rb") as opened, pyarrow.parquet.ParquetFile(opened) as file:
            names = file.schema_arrow.names
            if not is_header(names):
                raise CaseFileError(f"needs the columns `op_name` (or `operator name`) and `args`; it has {names}")
            fields = {
                name: field
                for name, field in zip(names, fields_of(names, ""), strict=True)
                if field or name == only_where
            }
            check_unpacked_size(opened, list(fields))
            for place, record in _records(file, list(fields)):
                if only_where is None or record.get(only_where):
                    yield from rows_of(fields.values(), map(record.get, fields), place)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise CaseFileError(f"not a readable Parquet file: {error}") from None


def flagged_ids(path: Path, column: str) -> set[str]:
    """The ids of the cases that have a row in which `column` is true."""
    collector = CaseCollector()
    for row in read_parquet(path, only_where=column):
        collector.add(row, "")
    return {case.id for case in collector.cases()}


def _records(file: Any, columns: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    number = 1
    for batch in file.iter_batches(BATCH_ROWS, columns=columns):
        for record in _as_python(batch, number):
            yield f"row {number}", record
            number += 1


def _as_python(batch: Any, first_row: int) -> list[dict[str, Any]]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            cause = "not UTF-8 text" if isinstance(error, UnicodeDecodeError) else f"a cell cannot be read: {error}"
            raise CaseFileError(cause, place=f"row {first_row}") from None
    # Again, a row at a time, to find the one to blame.
    return [record for at in range(len(batch)) for record in _as_python(batch.slice(at, 1), first_row + at)]
