"""Chooses the recorded cases that edge cases and the search start from. It reads their text, since that is quick."""

import re
from collections import Counter
from collections.abc import Sequence

from opgauge.records.case import Case

MOST_OUTLINES = 256
_DRAWN_SHAPE = re.compile(r"T\(\[([\d, ]*)\], \w+(?!\w|, values)")
_TENSOR = re.compile(r"T\(\[([\d, ]*)\], (\w+)[^()]*(?:\([^()]*\)[^()]*)?\)")
_LIST_OF_SIZES = re.compile(r"\[(?:-?\d+, )*\d{3,}(?:, -?\d+)*\]")
_LARGE_NUMBER = re.compile(r"(?<![\w.+-])(?:[6-9]|\d{2,})(?![\w.])")
_REPEATED_TENSOR = re.compile(r"(T\([^()]*\))(?:, \1){3,}")


def choose_bases(cases: Sequence[Case]) -> list[Case]:
    """For each operator, the smallest of its cases whose first two tensors have the most real dimensions."""
    best: dict[str, Case] = {}
    for case in cases:
        if (shapes := _shapes(case)) and not any("0" in shape for shape in shapes):
            best[case.op] = min(best.get(case.op, case), case, key=_rank)
    return list(best.values())


def search_bases(cases: Sequence[Case], count: int) -> list[Case]:
    """Up to `count` cases of one operator, each with another combination of dtypes, ranks and arguments.

    Where there are more combinations, each next one is the most unlike those chosen so far.
    """
    kinds: dict[frozenset[tuple[int, str]], Case] = {}
    for case in sorted(cases, key=_rank):
        if not any("0" in shape.split(", ") for shape, _ in _TENSOR.findall(case.args)[:2]):
            kinds.setdefault(frozenset(enumerate(_LARGE_NUMBER.sub("n", outline(case.args)).split(", "))), case)
    distances, chosen = dict.fromkeys(kinds, 2**31), list[Case]()
    while distances and len(chosen) < count:
        furthest = max(distances, key=distances.__getitem__)
        chosen.append(kinds[furthest])
        distances = {kind: min(near, len(kind ^ furthest)) for kind, near in distances.items() if kind != furthest}
    return chosen


def outlines(cases: Sequence[Case]) -> tuple[str, ...]:
    """The commonest forms of one operator's calls."""
    counts = Counter(outline(case.args) for case in cases)
    return tuple(sorted(sorted(counts), key=lambda text: -counts[text])[:MOST_OUTLINES])


def outline(args: str) -> str:
    """Argument text without sizes, strides or values: each tensor keeps only its rank and its dtype."""

    def bare(tensor: re.Match[str]) -> str:
        return f"T([{','.join('1' for size in tensor[1].split(',') if size)}],{tensor[2]})"

    return _REPEATED_TENSOR.sub(r"\1, \1, \1", _LIST_OF_SIZES.sub("[]", _TENSOR.sub(bare, args)))


def _shapes(case: Case) -> list[list[str]]:
    return [shape.split(", ") for shape in _DRAWN_SHAPE.findall(case.args)[:2]]


def _rank(case: Case) -> tuple[int, int, str]:
    return -sum(size not in ("", "1") for shape in _shapes(case) for size in shape), case.nbytes, case.id
