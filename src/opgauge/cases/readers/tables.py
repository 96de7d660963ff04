"""This module reads case tables in CSV, TSV and Markdown. Whatever stands above the header is taken for a title."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from opgauge.cases.merging.rows import Row
from opgauge.cases.readers.columns import fields_of, is_header, rows_of
from opgauge.records.errors import CaseFileError

SEPARATORS = (",", ";", "\t", "|")
# A header comes within this many lines, and is no longer than this.
TITLE_LINES = 1000
HEADER_CHARACTERS = 10_000

_BAR = re.compile(r"(?<!\\)\|")
# A cell may have several lines, but no later one names an operator.
_SWALLOWED = re.compile(r"\n[^\n]*?\b(aten|ai\.onnx|com\.microsoft)[.:]", re.IGNORECASE)
_RULE = re.compile(r"[\s|:+-]*")


class Header(NamedTuple):
    """A table's header: the number of its line, the character between its cells, and the columns' names."""

    line: int
    separator: str
    columns: list[str]


def find_header(text: str) -> Header | None:
    if "arg" not in text.lower():
        return None
    for number, line in enumerate(text.split("\n", TITLE_LINES)[:TITLE_LINES], 1):
        if len(line) <= HEADER_CHARACTERS and "arg" in line.lower():
            for separator in SEPARATORS:
                columns = _cells(line) if separator == "|" else next(csv.reader([line], delimiter=separator))
                if is_header(columns):
                    return Header(number, separator, columns)
    return None


def read_table(text: str, header: Header) -> Iterator[Row]:
    lines = text.split("\n")
    for number, line in enumerate(lines[: header.line - 1], 1):
        if "((" in line and "}" in line:
            raise CaseFileError("a case stands above the table's header", place=f"line {number}")
    columns, fields = header.columns, fields_of(header.columns, f"line {header.line}")
    records = _markdown(lines, header) if header.separator == "|" else _delimited(lines, header)
    for number, cells in records:
        place = f"line {number}"
        if not any("((" in cell for cell in cells) and is_header(cells):
            columns, fields = cells, fields_of(cells, place)
        elif any(map(str.strip, cells[len(columns) :])):
            advice = "write a bar in a cell as \\|" if header.separator == "|" else "put the arguments in double quotes"
            raise CaseFileError(f"the row has {len(cells)} cells and the header {len(columns)}; {advice}", place=place)
        else:
            yield from rows_of(fields, cells, place)


def _delimited(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    # The limit on a case's text is checked later, with a better message.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines)) + len(lines)))
    body = (f"{line}\n" for line in islice(lines, header.line, None))
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True)
    number = header.line + 1
    for cells in reader:
        if any(_SWALLOWED.search(cell) for cell in cells):
            raise CaseFileError("a double quote opens here and takes in the next rows", place=f"line {number}")
        # A comment is no row, nor is the fence that closes a table copied from Markdown.
        if not (cells and cells[0].startswith(("#", "```")) and not any("((" in cell for cell in cells[1:])):
            yield number, cells
        number = header.line + reader.line_num + 1


def _markdown(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """A table ends at a line with no bar. Prose and other tables may follow, but no case outside a case table."""
    is_inside = True
    for number, line in enumerate(islice(lines, header.line, None), header.line + 1):
        if _RULE.fullmatch(line):
            continue
        cells = _cells(line)
        is_inside = "|" in line and (is_inside or is_header(cells))
        if is_inside:
            yield number, cells
        elif "((" in line:
            raise CaseFileError("these arguments are not in a table of cases", place=f"line {number}")


def _cells(line: str) -> list[str]:
    cells = _BAR.split(line.strip().removeprefix("|"))
    return [cell.strip().strip("`").replace("\\|", "|") for cell in cells]
