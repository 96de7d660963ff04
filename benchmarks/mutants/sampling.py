"""This module lists the mutants of some originals, and draws a seeded sample of them."""

import ast
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain, zip_longest

from .mutations import KINDS, Mutation, argument_mutations, mutations_of
from .originals import Original, used_functions

# A one-line diff shows this many characters on either side of what changed.
CONTEXT = 45


@dataclass(frozen=True)
class Mutant:
    """A mutant is an original with one mutation in one of its files. Its id lasts until that statement is edited."""

    id: str
    original: Original
    path: str
    function: str
    mutation: Mutation

    @property
    def files(self) -> dict[str, str]:
        return {**self.original.files, self.path: self.mutation.applied_to(self.original.files[self.path])}

    def __str__(self) -> str:
        where = "" if self.function == self.original.function else f", in {self.function}"
        return f"{self.id} {self.original.name}{where} ({self.mutation.kind}): {_diff(self.mutation)}"


def all_mutants(originals: Iterable[Original]) -> list[Mutant]:
    """Lists every mutant. A mutation of a helper is given to one of the kernels that use it, so that it counts once."""
    users: dict[tuple[str, str], list[tuple[Original, str, ast.FunctionDef]]] = defaultdict(list)
    for original in originals:
        for path, function in used_functions(original):
            users[function.name, ast.dump(function)].append((original, path, function))
    return [mutant for sharing in users.values() for mutant in _of_function(sharing)]


def sample(mutants: Iterable[Mutant], count: int, seed: int) -> list[Mutant]:
    """Takes one mutant of each kind in turn. A smaller sample is the start of a larger one with the same seed."""
    shuffled = sorted(mutants, key=lambda mutant: _digest(seed, mutant.id))
    by_kind = ([mutant for mutant in shuffled if mutant.mutation.kind == kind] for kind in KINDS)
    return list(filter(None, chain.from_iterable(zip_longest(*by_kind))))[:count]


def _of_function(sharing: list[tuple[Original, str, ast.FunctionDef]]) -> Iterator[Mutant]:
    # A shared function has the same place in the same text for all of its users.
    original, path, function = sharing[0]
    mutations = list(mutations_of(original.files[path], function))
    if function.name == original.function:
        mutations += argument_mutations(original.files[path], function, _recorded(original, function))
    repeats: Counter[tuple[str, str]] = Counter()
    for mutation in mutations:
        repeats[change := (mutation.before, mutation.after)] += 1
        name, own, path = min(
            ((_digest(each.name, function.name, change, repeats[change]), each, path) for each, path, _ in sharing),
            key=lambda candidate: candidate[0],
        )
        yield Mutant(name[-10:], own, path, function.name, mutation)


def _recorded(original: Original, function: ast.FunctionDef) -> dict[str, ast.expr]:
    """Gives the arguments of the original's first case, under the names of its parameters."""
    positional, keyword = ast.parse(original.cases[0].args, mode="eval").body.elts
    named = dict(zip((each.arg for each in function.args.args), positional.elts, strict=False))
    return named | {key.value: value for key, value in zip(keyword.keys, keyword.values, strict=True)}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _diff(mutation: Mutation) -> str:
    if not mutation.before:
        return f"+ {mutation.after}"
    pair = mutation.before, mutation.after
    edits = [each for each in SequenceMatcher(None, *pair, autojunk=False).get_opcodes() if each[0] != "equal"]
    start, ends = max(edits[0][1] - CONTEXT, 0), (edits[-1][2] + CONTEXT, edits[-1][4] + CONTEXT)
    return "  =>  ".join(
        "..." * bool(start) + code[start:end] + "..." * (end < len(code)) for code, end in zip(pair, ends, strict=True)
    )
