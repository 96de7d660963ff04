"""A partial parser of WGSL, which finds a shader's module-scope declarations and no more than the runtime needs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

_TOKEN = re.compile(r"//[^\n]*|/\*|\w+|\S")
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    """A word or a punctuation mark, and its offsets in the source."""

    text: str
    start: int
    end: int


Tokens = list[Token]


@dataclass(frozen=True)
class Declaration:
    """One declaration of a shader: a function, a variable, a type, a struct's member or a parameter."""

    attributes: dict[str, Tokens]
    # `fn`, `var`, `struct`, `alias`, `enable` and so on. It is empty for a member or a parameter.
    keyword: str
    # What stands between `var<` and `>`.
    qualifiers: list[str]
    name: str
    # All that follows the name, up to the end of the declaration.
    rest: Tokens


class Outline:
    """A shader's source, split into its module-scope statements, with its declarations by name."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.statements = list(_statements(list(_tokens(source))))
        declarations = (declare(statement, has_keyword=True) for statement in self.statements)
        self.by_name = {each.name: each for each in declarations if each.keyword not in ("enable", "requires")}

    def text(self, tokens: Tokens) -> str:
        """The tokens as text, without comments, and with a space only where the source had a gap."""
        gaps = [" " if i and token.start > tokens[i - 1].end else "" for i, token in enumerate(tokens)]
        return "".join(gap + token.text for gap, token in zip(gaps, tokens, strict=True))

    def variables_used_by(self, function: str) -> list[Declaration]:
        """The module-scope variables that a function names, itself or through the functions that it calls."""
        seen, waiting = {function}, [function]
        while waiting:
            rest = self.by_name[waiting.pop()].rest
            for before, token in pairwise(rest):
                if token.text in self.by_name and token.text not in seen and before.text not in (".", "@"):
                    seen.add(token.text)
                    waiting += [token.text] if self.by_name[token.text].keyword == "fn" else []
        return [each for name, each in self.by_name.items() if name in seen and each.keyword == "var"]


def declare(tokens: Tokens, *, has_keyword: bool = False) -> Declaration:
    attributes, at = {}, 0
    while at + 2 < len(tokens) and tokens[at].text == "@":
        end = closing(tokens, at + 2) + 1 if tokens[at + 2].text == "(" else at + 2
        attributes[tokens[at + 1].text] = tokens[at + 3 : end - 1]
        at = end
    words = [token.text for token in tokens[at:]]
    keyword, qualifiers = words[0] if has_keyword and words else "", []
    skipped = int(has_keyword)
    if keyword == "var" and words[1:2] == ["<"] and ">" in words:
        qualifiers, skipped = [word for word in words[2 : words.index(">")] if word != ","], words.index(">") + 1
    return Declaration(
        attributes, keyword, qualifiers, "".join(words[skipped : skipped + 1]), tokens[at + skipped + 1 :]
    )


def closing(tokens: Tokens, at: int) -> int:
    """The position of the bracket that closes the one at `at`, or the last position if none does."""
    depth = 0
    for position in range(at, len(tokens)):
        depth += (tokens[position].text in _CLOSERS) - (tokens[position].text in _CLOSERS.values())
        if depth == 0:
            return position
    return len(tokens) - 1


def split_commas(tokens: Tokens) -> list[Tokens]:
    """At the commas outside every bracket and template list."""
    parts: list[Tokens] = [[]]
    at = angles = 0
    while at < len(tokens):
        text = tokens[at].text
        end = closing(tokens, at) if text in _CLOSERS else at
        if text == "," and angles == 0:
            parts.append([])
        else:
            parts[-1] += tokens[at : end + 1]
        # Only a type opens a template list; any other `<` is a comparison or a shift.
        opens = text == "<" and at > 0 and re.fullmatch(r"array|atomic|ptr|vec\d|mat\dx\d", tokens[at - 1].text)
        angles = max(angles + bool(opens) - (text == ">"), 0)
        at = end + 1
    return [part for part in parts if part]


def _tokens(source: str) -> Iterator[Token]:
    position = 0
    while match := _TOKEN.search(source, position):
        position = match.end()
        if match[0] == "/*":
            # Block comments nest.
            depth = 1
            while depth and (edge := _COMMENT_EDGE.search(source, position)):
                depth, position = depth + (1 if edge[0] == "/*" else -1), edge.end()
        elif not match[0].startswith("//"):
            yield Token(match[0], match.start(), position)


def _statements(tokens: Tokens) -> Iterator[Tokens]:
    start = at = 0
    while at < len(tokens):
        text = tokens[at].text
        at = closing(tokens, at) if text == "{" else at
        if text in ("{", ";"):
            if statement := tokens[start : at + (text == "{")]:
                yield statement
            start = at + 1
        at += 1
