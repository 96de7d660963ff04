"""Combines a menu's options into calls, so that a few hundred calls cover the menu several times over."""

import itertools
import random
from collections.abc import Iterator, Sequence

from opgauge.judge.search.draft import Aspect, Change, Option
from opgauge.judge.search.menu import Menu

# The share of calls that get a change of each aspect. A change can hide another, so none is in every call.
RATES = {
    Aspect.SIZE: 0.7,
    Aspect.ARGUMENT: 0.6,
    Aspect.SHAPE: 0.2,
    Aspect.DTYPE: 0.3,
    Aspect.LAYOUT: 0.55,
    Aspect.VALUES: 0.6,
}
# The chance of each further argument, up to three, since arguments interact as padding does with `ceil_mode`.
ANOTHER_ARGUMENT = 0.45


def plan(menu: Menu, seed: int, batch: int, batches: int, calls: int) -> Iterator[list[Change]]:
    """The changes of each call of one batch, without end. The batches share out the menu between them.

    Up to half of the `calls` are crossings, which come first and have nothing added that could hide them.
    """
    chance = random.Random(f"{seed} {batch}")

    def share(options: Sequence[Option]) -> list[Option]:
        """This batch's own options, then the others'."""
        shuffled = random.Random(seed).sample(options, len(options))
        return [option for turn in range(batches) for option in shuffled[(batch + turn) % batches :: batches]]

    yield from map(list, share(menu.crossings)[: min(calls // 2, -(-len(menu.crossings) // batches))])
    queues = {aspect: itertools.cycle(share(options)) for aspect, options in menu.options.items()}
    while True:
        options = [next(queue) for aspect, queue in queues.items() if chance.random() < RATES[aspect]]
        for _ in range(2 if any(option[0].aspect is Aspect.ARGUMENT for option in options) else 0):
            if chance.random() < ANOTHER_ARGUMENT:
                options.insert(0, chance.choice(menu.options[Aspect.ARGUMENT]))
        yield list({(change.aspect, change.subject): change for option in options for change in option}.values())
