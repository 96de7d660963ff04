"""The child process that lists definitions' cases."""

import itertools
import math
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from msgspec import msgpack

from opgauge.definitions.draws import LISTING_SEED, drawing
from opgauge.definitions.listing import REQUEST, Listed
from opgauge.definitions.loaded import Example, LoadedDefinition
from opgauge.definitions.loading import load_definition
from opgauge.definitions.modules import weights_of
from opgauge.definitions.survey import Limiting
from opgauge.definitions.template import Template
from opgauge.ops.dispatch import tensors_in
from opgauge.records.definition import Definition
from opgauge.records.errors import BrokenDefinition, Unjudgeable

MAX_CASES = 10_000
LIMIT_S = 600
# The size of a reference's outputs is not worth a longer run than this.
MOST_OPERATORS = 300
# Nor is it for inputs this small, since the first run on the meta device imports Dynamo, which takes seconds.
SMALL_BYTES = 2**20


def main(scratch: str) -> None:
    """Answers each definition of the request in a file named by its number: with its cases, or with an error."""

    def time_out(*_: object) -> None:
        raise TimeoutError(f"its cases were not listed after {LIMIT_S} s")

    signal.signal(signal.SIGALRM, time_out)
    for number, definition in enumerate(msgpack.decode(Path(scratch, REQUEST).read_bytes(), type=list[Definition])):
        signal.alarm(LIMIT_S)
        answer: list[Listed] | str
        try:
            answer = listed(load_definition(definition, Path(scratch)))
        except Unjudgeable as error:
            answer = str(error)
        Path(scratch, str(number)).write_bytes(msgpack.encode(answer))
        if isinstance(answer, str):
            break
    # A definition may have left threads running.
    os._exit(0)


def listed(loaded: LoadedDefinition) -> list[Listed]:
    """On the meta device, where tensors need no memory. Code that reads their values needs real ones."""
    with suppress(BrokenDefinition):
        return _listed_on(loaded, torch.device("meta"))
    return _listed_on(loaded, torch.device("cpu"))


def describe(example: Example, reference: Callable[..., Any]) -> Listed:
    template = Template(example, reference)
    weights = weights_of(reference) if isinstance(reference, torch.nn.Module) else []
    nbytes = sum(each.nbytes for each in template.arguments.tensors()) + sum(each.tensor.nbytes for each in weights)
    return Listed(
        args=str(template.arguments),
        nbytes=max(nbytes, _output_bytes(example, reference) if nbytes > SMALL_BYTES else 0),
        has_gradients=bool(template.gradients),
        calls=example.calls,
        name=example.name,
        count=example.count,
    )


def _listed_on(loaded: LoadedDefinition, device: torch.device) -> list[Listed]:
    with drawing(loaded, device, LISTING_SEED) as seed:
        reference = loaded.reference()
        seed(0)
        cases = [describe(make(), reference) for make in itertools.islice(loaded.examples(), MAX_CASES + 1)]
    if not 0 < len(cases) <= MAX_CASES:
        raise BrokenDefinition(f"{loaded.path}: it must have from 1 to {MAX_CASES:,} cases")
    return cases


def _output_bytes(example: Example, reference: Callable[..., Any]) -> int:
    """It is 0 where that cannot be found for nothing."""
    if all(each.is_meta for each in tensors_in((example.positional, dict(example.keyword)))):
        with suppress(Exception), torch.no_grad(), Limiting(operators=MOST_OPERATORS, elements=math.inf):
            return sum(each.nbytes for each in tensors_in(reference(*example.positional, **example.keyword)))
    return 0
