"""These helpers format numbers, tables and users' text for a terminal."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Spells out control characters, which a terminal would obey. Names and messages come from users' files."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def table_lines(rows: Sequence[Sequence[str]], *, right: Collection[int] = ()) -> Iterator[str]:
    """Pads plain columns. rich takes many seconds over the corpus, and wraps what users would grep."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if len(widths) - 1 not in right:
        widths[-1] = 0
    template = "  ".join(f"%{'' if i in right else '-'}{width}s" for i, width in enumerate(widths))
    for row in rows:
        line = (template % tuple(row)).rstrip()
        yield line if line.isprintable() else escape_controls(line.replace("\n", " "))


def filled_table(
    rows: Sequence[Sequence[str]], *, left: Collection[str], style: Callable[..., Iterator[str]] = table_lines
) -> Iterator[str]:
    """A table without its empty columns. `left` names the columns that hold text, and the rest align right."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    right = {position for position, column in enumerate(columns) if column[0] not in left}
    return style(list(zip(*columns, strict=True)), right=right) if columns else iter(())


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    factor, unit = (1e6, "us") if abs(seconds) < 1e-3 else (1e3, "ms") if abs(seconds) < 1 else (1, "s")
    return f"{seconds * factor:.1f} {unit}"


def size(nbytes: float | None) -> str:
    if nbytes is None:
        return ""
    factor, unit = next((each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if nbytes >= each[0]), (0, ""))
    return f"{nbytes / factor:.1f} {unit}" if factor else f"{nbytes:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float | None) -> str:
    """A share as a percentage. It is never rounded to 0 or 100, which would hide one failure in a thousand."""
    if share is None:
        return ""
    return ">99.9%" if 0.999 < share < 1 else "<0.1%" if 0 < share < 0.001 else f"{round(share * 100, 1) + 0:g}%"


def saving(share: float | None) -> str:
    """The share of the baseline's time that is saved. A loss is given as a ratio, since it can pass 100%."""
    return percent(share) if share is None or share >= 0 else f"{ratio(1 - share)} as long"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{ratio(low)[:-1]} to {ratio(high)[:-1]}"
