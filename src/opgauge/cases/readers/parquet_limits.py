"""This module refuses a Parquet file that would unpack to too much, without unpacking it.

A file of a few hundred bytes can hold gigabytes in three ways. Its pages are compressed, and a list's elements are
run-length encoded, and the footer gives the sizes of both. A string may also be stored once and stand for many,
in a dictionary or as the prefix of the next string, and only the column itself shows how often.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, BinaryIO

from opgauge.records.errors import CaseFileError

MAX_ROWS = 5_000_000
MAX_UNPACKED_BYTES = 256 * 2**20
# About what an element of a list takes once it is a Python object.
ELEMENT_BYTES = 64


def check_unpacked_size(opened: BinaryIO, columns: list[str]) -> None:
    """Raises CaseFileError if these columns of the file are past a limit."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(opened)
    groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
    if (rows := sum(group.num_rows for group in groups)) > MAX_ROWS:
        raise CaseFileError(f"the file has {rows:,} rows; the limit is {MAX_ROWS:,}")
    # Parquet stores a column as one or more leaves of plain values, and a leaf as one chunk in each row group.
    leaves = {
        column: [at for at, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(f"{column}.")]
        for column in columns
    }
    _check_total(
        _stated_bytes(group.column(leaf), file.schema.column(leaf))
        for group in groups
        for column in columns
        for leaf in leaves[column]
    )
    every_path = [leaf.path for leaf in file.schema]
    encoded = ParquetFile(opened, metadata=file.metadata, read_dictionary=every_path)
    _check_total(
        size
        for at, group in enumerate(groups)
        for column in columns
        for size in _string_bytes(file, encoded, at, column, [group.column(leaf) for leaf in leaves[column]])
    )


def _check_total(sizes: Iterable[int]) -> None:
    if any(total > MAX_UNPACKED_BYTES for total in accumulate(sizes)):
        raise CaseFileError(f"its cases unpack to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")


def _stated_bytes(chunk: Any, leaf: Any) -> int:
    """A chunk's size by the footer. `leaf.length` is the size of a value of fixed length."""
    is_nested = leaf.path != leaf.name or leaf.max_repetition_level > 0
    value_bytes = max(leaf.length or 0, ELEMENT_BYTES if is_nested else 0)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * value_bytes))


def _string_bytes(file: Any, encoded: Any, group: int, column: str, chunks: list[Any]) -> Iterator[int]:
    """The bytes of one column's strings in one row group, in parts. `encoded` is the file, read as dictionaries."""
    strings = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY" and chunk.num_values]
    if not strings:
        return
    if not any(encoding.startswith("DELTA") for chunk in strings for encoding in chunk.encodings):
        table = encoded.read_row_group(group, [column])
        yield from (_expanded_bytes(array) for each in table.columns for array in each.chunks)
    elif [chunk.path_in_schema for chunk in chunks] == [column]:
        # pyarrow cannot read these as a dictionary. No string is longer than its chunk, so such a batch is small.
        batch_rows = max(MAX_UNPACKED_BYTES // 4 // max(strings[0].total_uncompressed_size, 1), 1)
        yield from (batch.nbytes for batch in file.iter_batches(batch_rows, [group], [column]))
    else:
        # Even one row of lists may be too much, so the worst case has to stand for it.
        yield from (chunk.num_values * chunk.total_uncompressed_size for chunk in strings)


def _expanded_bytes(array: Any) -> int:
    """The bytes of an Arrow array, with each use of a dictionary's string counted."""
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_expanded_bytes, array.flatten()))
    if isinstance(array, pyarrow.ExtensionArray):
        return _expanded_bytes(array.storage)
    return _expanded_bytes(array.values) if array.type.num_fields else int(array.nbytes)
