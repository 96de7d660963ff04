"""Case tables as Parquet, such as the data set's two: the main one with counts, and the mapping to models."""

from collections.abc import Iterator
from pathlib import Path

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.readers.columns import fields_of, is_header, rows_of
from opgauge.records.errors import CaseFileError

# A small file can unpack to any size.
MAX_ROWS = 5_000_000


def read_parquet(path: Path) -> Iterator[Row]:
    # pyarrow takes longer to import than most case files take to read.
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if not is_header(names):
                raise CaseFileError(f"needs the columns `op_name` (or `operator name`) and `args`; it has {names}")
            if file.metadata.num_rows > MAX_ROWS:
                raise CaseFileError(f"the file has {file.metadata.num_rows:,} rows; the limit is {MAX_ROWS:,}")
            used = {name: field for name, field in zip(names, fields_of(names, ""), strict=True) if field}
            records = (record for batch in file.iter_batches(4096, columns=list(used)) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield from rows_of(used.values(), map(record.get, used), f"row {number}")
    except pyarrow.ArrowException as error:
        raise CaseFileError(f"not a readable Parquet file: {error}") from None


def flagged_ids(path: Path, column: str) -> set[str]:
    """The cases of the rows where `column` is true, in a file that `read_parquet` can read."""
    import pyarrow.parquet

    collector, table = CaseCollector(), pyarrow.parquet.read_table(path)
    fields = fields_of(table.column_names, "")
    for record in table.to_pylist() if column in table.column_names else ():
        for row in rows_of(fields, record.values(), "") if record[column] else ():
            collector.add(row, "")
    return {case.id for case in collector.cases()}
