"""These helpers write GitHub's Markdown, in which users' text can become no markup, link or mention."""

import re
from collections.abc import Collection, Iterator, Sequence

from opgauge.report.text import escape_controls

# A word of prose or a figure. GitHub gives a meaning to much else, such as `@name`, `#12` and `www.example.org`.
_PLAIN_WORD = re.compile(r"[^\W_]+(?:['/-][^\W_]+)*|-?\d[\d,.]*[%x]?|")
_WORD = re.compile(r'(?P<before>[("]*)(?P<word>\S*?)(?P<after>[)",.;:]{0,3})(?P<space>\s+|$)')


def inline(text: str) -> str:
    """The text on one line. Whatever is not a plain word is set as code, since a backslash does not stop a mention."""
    return _WORD.sub(_set_word, escape_controls(" ".join(text.split())))


def code_block(lines: Sequence[str]) -> Iterator[str]:
    text = escape_controls("\n".join(lines))
    fence = _fence(text, 3)
    yield from (fence, text, fence)


def table_lines(rows: Sequence[Sequence[str]], *, right: Collection[int] = ()) -> Iterator[str]:
    header, *body = ("| " + " | ".join(inline(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)
    yield header
    yield "|" + "".join("--:|" if at in right else "---|" for at in range(len(rows[0])))
    yield from body


def _set_word(match: re.Match[str]) -> str:
    if _PLAIN_WORD.fullmatch(word := match["word"]):
        return match[0]
    fence, margin = _fence(word, 1), " " * ("`" in word)
    return f"{match['before']}{fence}{margin}{word}{margin}{fence}{match['after']}{match['space']}"


def _fence(text: str, shortest: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
