"""A summary is a list of blocks. Each kind of block can be written for a terminal or as Markdown."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from opgauge.report import markdown
from opgauge.report.text import escape_controls, filled_table, table_lines

SUMMARY_FORMATS = ("text", "markdown")


@dataclass(frozen=True)
class Sentences:
    """A paragraph, with one statement on each line."""

    lines: Sequence[str]

    def as_text(self) -> Iterable[str]:
        return self.lines

    def as_markdown(self) -> Iterable[str]:
        return map(markdown.inline, self.lines)


@dataclass(frozen=True)
class Verbatim:
    """Lines whose spacing matters, such as a kernel's error or a command."""

    lines: Sequence[str]

    def as_text(self) -> Iterable[str]:
        return self.lines

    def as_markdown(self) -> Iterable[str]:
        return markdown.code_block(self.lines) if self.lines else ()


@dataclass(frozen=True)
class Table:
    """A header and its rows. `left` names the columns that hold text."""

    rows: Sequence[Sequence[str]]
    left: Collection[str]

    def as_text(self) -> Iterable[str]:
        return filled_table(self.rows, left=self.left)

    def as_markdown(self) -> Iterable[str]:
        return filled_table(self.rows, left=self.left, style=markdown.table_lines)


@dataclass(frozen=True)
class Legend:
    """Terms, each with its meaning."""

    meanings: Sequence[tuple[str, str]]

    def as_text(self) -> Iterable[str]:
        return table_lines([(f"  {term}:", meaning) for term, meaning in self.meanings]) if self.meanings else ()

    def as_markdown(self) -> Iterable[str]:
        return (f"- {markdown.inline(f'{term}: {meaning}')}" for term, meaning in self.meanings)


Block = Sentences | Verbatim | Table | Legend


def written(blocks: Iterable[Block], format: str) -> str:
    """The blocks that are not empty, with a blank line after each but the last."""
    parts = ("\n".join(block.as_markdown() if format == "markdown" else block.as_text()) for block in blocks)
    return escape_controls("\n\n".join(filter(None, parts)))
